"""A job leaks awkward secrets in every usual way, and no piece of one shows anywhere."""

import json
import re
from pathlib import Path

from tests.rig.waiting import wait_for

RIG = Path(__file__).parents[1] / "rig"
ON_THE_LAPTOP = {
    "TOKEN": "QzhfKwTgXjVmRb_WpYdNs7LcHv",
    "PASSWORD": "JrUkxB/ZnFq'é\"GtMwyD \\VhsKpE&😀%TbXcuR",
    "KEY": "-----BEGIN KEY-----\nMqZvHx+RkWnLd/PyTgCs\nBfXjUe=\n-----END KEY-----",
}
ON_THE_HOST = 'DwYrNk$LzQe "SxGvPb"/HmCtJa'
PIECES = {
    word[at : at + 6]
    for word in re.findall("[A-Za-z0-9]+", " ".join([*ON_THE_LAPTOP.values(), ON_THE_HOST]))
    for at in range(len(word) - 5)
}
COMMANDS = [
    *("status", "diagnose", "runs", "stacks", "stacks --saved", "top --once", "plot"),
    *("watch --once --lines 1000", "watch --once --grep error", "diagnose .dflashctl/train_tl.log"),
]


def test_no_piece_of_a_secret_is_in_any_output_record_notice_or_pane(lab):
    lab.env |= ON_THE_LAPTOP
    env_file = lab.put(f"{lab.home}/env", f"HOSTS='{ON_THE_HOST}'\n")
    for name in ("leaky_job.py", "escapings.py"):
        lab.write(name, (RIG / name).read_text())
    lab.configure(
        command="python3 leaky_job.py TOKEN PASSWORD KEY HOSTS",
        env={name: f"${{{name}}}" for name in ON_THE_LAPTOP},
        env_file=str(env_file),
        notify='cat >> ~/notices; printf "%q " "$PASSWORD" "$HOSTS" >&2; false',
        stall_after="3s",
    )
    launched = lab.launch(flags=["--wait", "-v"], code=None)
    lab.wait_for_log("the end, unfinished")
    [record] = lab.file(".dflashctl/records").glob("1-*")
    wait_for((record / "stacks.json").exists)
    assert all(piece in lab.log() for piece in PIECES)

    shown = {"launch": launched.out + launched.err}
    shown["pane"] = lab.sh("tmux capture-pane -p -J -S -")
    for command in [*COMMANDS, "stop", "diagnose --tag tl", "watch"]:
        for flags in ([], ["--json"]):
            result = lab.run(*command.split(), *flags, code=None)
            assert result.code in (0, 1), result.err
            shown[" ".join([command, *flags])] = result.out + result.err
    for name in ("diagnose .dflashctl/train_tl.log", "diagnose .dflashctl/train_tl.log --json"):
        # A file is read on the laptop, which does not know the host's secrets.
        shown[name] = re.sub("|".join(re.findall("[A-Za-z]{6}", ON_THE_HOST)), "", shown[name])
    for path in [*lab.file("").rglob("*"), *lab.home.rglob("*")]:
        if path.is_file() and path not in (env_file, lab.file("train_tl.log")):
            shown[path.name] = path.read_text(errors="replace")

    found = {
        name: re.search(f"({'|'.join(PIECES)}).{{0,40}}", text) for name, text in shown.items()
    }
    assert not "\n".join(f"{name} shows {one[0]}" for name, one in found.items() if one)
    records = ("stacks.json", "supervision.json", "health.json", "notify.json", "notices")
    for name in ("pane", "status", "stacks --json", "top --once --json", "watch", *records):
        assert "***" in shown[name], name
    assert json.loads(shown["notices"].splitlines()[-1])["state"]


def test_the_reason_for_not_resuming_is_masked(lab):
    lab.env["CACHE"] = f"{lab.home}/cache"
    lab.configure(env={"TORCHINDUCTOR_CACHE_DIR": "${CACHE}"})
    lab.launch()
    [record] = lab.file(".dflashctl/records").glob("*/run.json")
    pids = [json.loads(record.read_text())["supervisor"]["pid"], *lab.pids()]
    lab.sh(f"kill -KILL {' '.join(map(str, pids))} || true")
    lab.wait_for_state("lost")
    lab.env["CACHE"] = f"/{ON_THE_LAPTOP['TOKEN']}"
    [refused] = lab.run("resume", "tl", "--json", code=1).json["not_resumed"]
    assert "`clear` refuses ***" in refused["reason"]
