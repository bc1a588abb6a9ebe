"""Read `doctor`'s report, and carry out a fix as a user would: by pasting what it printed."""

import re
import shlex

import yaml

from dflashctl.operations.doctor.checklist import CHECK_IDS
from tests.rig.waiting import wait_for

# A command is a whole line, or the end of one after a colon.
_COMMAND = re.compile(r"(?:^ *|: )((?:ssh[\w-]*|pct|dflashctl|chown) .*)$", re.MULTILINE)


class Report(dict):
    def __init__(self, lab, *flags, code=None):
        report = lab.run("doctor", "--json", *flags, code=code).json
        super().__init__((check["id"], check) for check in report["checks"])
        assert tuple(self) == CHECK_IDS
        assert report["fit"] == (self.errors == [])
        for check in self.values():
            assert bool(check["fix"]) == (check["state"] in ("error", "warning")), check

    @property
    def errors(self):
        return [name for name, check in self.items() if check["state"] == "error"]

    def finds(self, name, state, message="", fix=""):
        check = self[name]
        assert check["state"] == state, check
        assert message in check["message"]
        assert fix in (check["fix"] or "")


def command_in(text, words):
    """The first command in this text that has all these words."""
    commands = [c for c in _COMMAND.findall(text) if all(word in c for word in words.split())]
    assert commands, f"no command has {words!r} in:\n{text}"
    return commands[0]


def paste(lab, command, answers=()):
    """Run it in a terminal on the laptop, answer each (question, keys), and return its output."""
    dflashctl = f'dflashctl() {{ {shlex.join(lab.cli)} "$@"; }}'
    terminal = lab.terminal("-c", f"{dflashctl}\n{command}\necho exit=$?", program=["bash"])
    for question, keys in answers:
        wait_for(lambda q=question: q in terminal.text or "exit=" in terminal.text)
        terminal.type(keys)
    wait_for(lambda: "exit=" in terminal.text, 600)
    terminal.finish()
    assert "exit=0" in terminal.text, f"{command}\n{terminal.text}"
    return terminal.text


def set_in_hosts_yaml(lab, fix):
    [setting] = re.findall(r"`(\w+: [^`]+)`", fix)
    lab.configure(**yaml.safe_load(setting))


def run_there(lab, fix):
    lab.sh(fix.split("run there: ")[1])


def add_to_sudoers(lab, fix):
    with (lab.folder / "etc/sudoers").open("a") as sudoers:
        sudoers.write(fix.partition("sudoers there: ")[2] + "\n")
