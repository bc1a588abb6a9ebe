"""Both ends agree on each request, and mypy notices when one does not."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dflashctl.agent.common import errors, requests
from dflashctl.agent.store.context import HANDLERS

MISTAKES = """
from dflashctl.agent.common.requests import LOG_LINES, STATUS, WATCH
from dflashctl.agent.store.context import Context, handles
from dflashctl.host.connection import Host

def call(host: Host, context: Context) -> None:
    host.request(STATUS, "tl")["state"]
    host.request(STATUS, 5)  # wrong
    host.request(STATUS, "tl")["stat"]  # wrong
    context.emit(LOG_LINES, ["a"])  # wrong
    LOG_LINES.to(lambda data: data["text"])  # wrong

@handles(WATCH)  # wrong
def watch(context: Context, tag: str) -> None: ...
"""


def test_each_request_has_a_name_and_a_handler_of_its_own():
    declared = [one for one in vars(requests).values() if isinstance(one, requests.Request)]
    for request in declared:
        importlib.import_module(f"dflashctl.agent.handlers.{request.module}")
    assert sorted(request.name for request in declared) == sorted(HANDLERS)


def test_mypy_checks_both_ends():
    command = [sys.executable, "-m", "mypy", "--config-file=", "--follow-imports=silent", "-c"]
    root = Path(__file__).parents[4]
    done = subprocess.run([*command, MISTAKES], capture_output=True, text=True, cwd=root)
    wrong = {str(n) for n, line in enumerate(MISTAKES.split("\n"), 1) if "# wrong" in line}
    assert set(re.findall(r"<string>:(\d+): error", done.stdout)) == wrong


@pytest.mark.parametrize(
    "error",
    [errors.MissingPackage("tmux"), errors.NeedsConfirmation("why", "7-ab"), errors.NotFound("x")],
)
def test_an_error_keeps_its_class_and_its_fields(error):
    copy = errors.decode_error(errors.encode_error(error))
    assert (type(copy), vars(copy), str(copy)) == (type(error), vars(error), str(error))
