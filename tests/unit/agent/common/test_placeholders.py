import subprocess
from urllib.parse import quote

import pytest

from dflashctl.agent.common.errors import CheckFailed
from dflashctl.agent.common.placeholders import program_of, with_secrets, without_secrets
from dflashctl.agent.common.text import shell_words

SECRETS = ["hf_token", "hf_token/longer", "-----BEGIN\nkey material\n" + "x" * 300, "1"]


def launch(*args, command="train", secrets=SECRETS):
    return {"command": command, "args": list(args), "secrets": secrets}


@pytest.mark.parametrize("secret", SECRETS[:3])
def test_a_secret_is_stored_as_a_placeholder_and_put_back_exactly(secret):
    typed = launch("--lr", "1", f"--key={secret}{secret}", "***", command=f"KEY={secret} train")
    stored = without_secrets(typed, SECRETS)
    shown = program_of(stored)
    assert (shown["command"], shown["args"]) == (
        "KEY=*** train",
        ["--lr", "1", "--key=******", "***"],
    )
    assert secret[:8] not in str([stored["command"], stored["args"]])
    assert without_secrets(stored, SECRETS) == stored
    assert with_secrets(stored) == typed


@pytest.mark.parametrize(
    ("typed", "now"), [("hf_token", ["rotated"]), (quote("pass/word", safe=""), ["pass/word"])]
)
def test_a_secret_that_has_changed_or_was_escaped_is_not_guessed(typed, now):
    stored = without_secrets(launch("-v", typed, secrets=now), ["hf_token", "pass/word"])
    with pytest.raises(CheckFailed, match=r"argument 2 \(\*\*\*\) held a secret"):
        with_secrets(stored)


def test_arguments_are_shown_on_one_line_that_bash_reads_back():
    words = ["", "lr=3e-3", "a b", "it's", "$HOME", "*", "é", "a\nb\x1b[31m'\"\\", "\udcff"]
    line = shell_words(words)
    assert line.isprintable()
    printed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"])
    assert printed.decode(errors="surrogateescape").split("\0")[:-1] == words
