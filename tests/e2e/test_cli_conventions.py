"""What any command line is expected to do: a version, colour, completion and closed streams."""

import re
import sys
from pathlib import Path

import pytest

COLOUR = re.compile(r"\x1b\[(?:\d+;)*(?:3[0-8]|9[0-7])[;m]")


def test_version(lab):
    assert re.fullmatch(r"dflashctl \d+\.\d+\.\d+\n", lab.run("--version").out)


def test_colour_on_a_terminal_but_not_with_no_color_or_in_a_pipe(lab):
    lab.launch()
    for arguments in (["status"], ["releases"], ["--help"]):
        lab.env.pop("NO_COLOR", None)
        piped = lab.run(*arguments)
        assert "\x1b" not in piped.out + piped.err
        for no_color in (False, True):
            lab.env |= {"NO_COLOR": "1"} if no_color else {}
            terminal = lab.terminal(*arguments)
            terminal.finish()
            assert bool(COLOUR.search(terminal.text)) != no_color


def test_bash_completes_commands_hosts_and_tags(lab):
    lab.launch(tag="sweep-1")
    lab.env["PATH"] = f"{Path(sys.executable).parent}:{lab.env['PATH']}"
    terminal = lab.terminal(program=["bash", "--norc"])
    terminal.type(f"source <({sys.executable} -m dflashctl --show-completion); echo $((6*7))\n")
    terminal.expect("42")
    for keys, completed in (("dflashctl stat", "status"), ("-H l", "-H lab"), ("-t sw", "sweep-1")):
        terminal.type(keys + "\t")
        terminal.expect(completed)
        terminal.type(" ")
    terminal.type("\n")
    terminal.expect("train_sweep-1.log")


@pytest.mark.parametrize("closed", [">&-", "2>&-", "<&-", "<&- >&- 2>&-"])
def test_a_closed_stream_is_treated_as_the_null_device(lab, closed):
    lab.launch("exit:0", flags=["--wait"])
    lab.cli = ["bash", "-c", f'exec "$@" {closed}', "-", *lab.cli]
    for command in (["status"], ["status", "--json"], ["watch"], ["exec", "--", "cat"]):
        assert "Traceback" not in lab.run(*command).err
