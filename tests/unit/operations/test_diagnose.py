"""`diagnose FILE`."""

import bz2
import gzip
import json
import lzma
import subprocess
import sys

import pytest

from dflashctl.agent.common.errors import UsageError
from dflashctl.operations.diagnose import diagnose_file
from tests.unit.agent.logs.test_diagnosis import FX, crash, steps


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: text.rstrip().encode("cp1252"),
        lambda text: text.replace("using FX", "using\xa0FX").encode(),
        lambda text: text.encode("utf-16-le"),
        lambda text: f"🚀 {text}".encode("utf-16-le"),
        lambda text: ("\x1b[31m╭\x1b[0m" * 30 + text).encode("utf-16-be"),
        lambda text: ("🚀" * 200 + text).encode("utf-16"),
        lambda text: bytes(5001) + text.encode(),  # as logrotate's copytruncate leaves it
        lambda text: ("\b\b\b\b 1/2 [==>..]" * 60 + text).encode(),  # as Keras redraws its bar
        lambda text: f"BM25 {text}".encode(),  # which starts as a bitmap does
        lambda text: b"MZ caf\xe9 " + text.encode(),
        lambda text: gzip.compress(text.encode("utf-16")),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_a_file_as_people_save_it(tmp_path, save):
    (tmp_path / "log").write_bytes(save(steps(1, 3) + "café\n" + crash(FX, thread="drafter-1")))
    result = diagnose_file(tmp_path / "log")
    assert [(f["id"], f["thread"], f["line"]) for f in result["findings"]] == [
        ("fx-trace-race", "drafter-1", 5)
    ]
    assert result["progress"]["step"] == 3


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "No such file"),
        (b"PK\x03\x04", "its type is zip"),
        (bz2.compress(b"step=1", 1), "its type is bz2"),
        (lzma.compress(b"step=1"), "its type is xz"),
        (b"{\\rtf1 step=1}", "its type is rtf"),
        (gzip.compress(b"step=1", mtime=0)[:-9], "cannot read"),
    ],
)
def test_what_is_no_log_is_refused(tmp_path, content, said):
    if content:
        (tmp_path / "log").write_bytes(content)
    with pytest.raises(UsageError, match=said):
        diagnose_file(tmp_path / "log")


def test_the_command_needs_no_hosts_yaml_and_reads_stdin(tmp_path):
    def run(text, *flags):
        command = [sys.executable, "-m", "dflashctl", "diagnose", "-", *flags]
        return subprocess.run(command, input=text, capture_output=True, text=True, cwd=tmp_path)

    failed = run(crash("KeyError: \x1b]0;title\x07[bold]\x1b[2J"))
    assert (failed.returncode, failed.stdout.splitlines()[1]) == (
        1,
        "error: KeyError: [bold] (log line 4)",
    )
    healthy = run(steps(1, 2), "--json")
    assert (healthy.returncode, json.loads(healthy.stdout)["progress"]["loss"]) == (0, 2.5)
