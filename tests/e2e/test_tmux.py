"""A run beside the user's tmux settings, and after a cleaner of /tmp took tmux's socket."""

import pytest

from tests.rig.kinds import in_container
from tests.rig.waiting import wait_for

SOCKETS = "${TMUX_TMPDIR:-/tmp}/tmux-$(id -u)"
# As tmux-resurrect does on a new server: it replaces the only pane with the saved ones.
RESTORE = "run-shell -b 'sleep 0.5; tmux split-window -t train; tmux kill-pane -t %0'"


def sessions(lab, server="default"):
    return lab.sh(f"tmux -L {server} ls -F '#S'", check=False).split()


def attach_and_detach(lab):
    terminal = lab.terminal("attach")
    terminal.expect("step=")
    terminal.type("\x02d")
    assert terminal.finish() == 0


@pytest.mark.parametrize(
    "config",
    [
        "set -s exit-unattached on",
        "set-hook -g session-created 'rename-session x'\nset-hook -g client-detached kill-server",
        RESTORE,
    ],
    ids=["exit-unattached", "hooks", "plugin"],
)
def test_a_config_that_would_end_the_run_gets_no_say(lab, config):
    lab.put(f"{lab.home}/.tmux.conf", config + "\n")
    said = lab.launch().err
    attach_and_detach(lab)

    assert f"{lab.home}/.tmux.conf:1 could end a run" in said
    assert "tmux -L dflashctl attach -t train" in said
    assert lab.status()["state"] == "running"
    assert (sessions(lab), sessions(lab, "dflashctl")) == ([], ["train"])


def test_a_harmless_or_broken_config_leaves_the_run_where_tmux_attach_finds_it(lab):
    settings = ["destroy-unattached on", "default-command false", "exit-empty off", "nonsense 1"]
    config = [*(f"set -g {one}" for one in settings), "bind x kill-pane", "no-such-command"]
    lab.put(f"{lab.home}/.tmux.conf", "\n".join(config[:-1]) + "\n")
    assert "of its own" not in lab.launch().err
    assert (
        lab.sh("tmux show -gv default-command; tmux show -gv destroy-unattached") == "false\non\n"
    )
    lab.run("stop")
    lab.sh("tmux kill-server")

    lab.put(f"{lab.home}/.tmux.conf", "\n".join(config) + "\n")
    assert lab.launch(flags=["--json"]).json["state"] == "running"
    assert sessions(lab) == ["train"]


def test_a_running_server_is_judged_by_its_settings_and_keeps_them(lab):
    lab.put(f"{lab.home}/.tmux.conf", "run-shell true\n")
    lab.sh("tmux new -d -s mine 'sleep 600'")
    lab.launch(tag="old")
    assert sessions(lab) == ["mine", "train"]

    lab.sh("tmux set-hook -g client-detached kill-server")
    assert "tmux's client-detached could end a run" in lab.launch().err
    assert lab.status("--tag", "old")["state"] == "stopped"
    assert (sessions(lab), sessions(lab, "dflashctl")) == (["mine"], ["train"])
    assert lab.sh("tmux show-hooks -g client-detached") == "client-detached[0] kill-server\n"

    lab.sh("tmux set-hook -gu client-detached")
    lab.launch(tag="new")
    assert lab.status("--tag", "tl")["state"] == "stopped"
    assert (sessions(lab), sessions(lab, "dflashctl")) == (["mine", "train"], [])


@in_container
def test_attach_launch_and_stop_get_a_removed_socket_back(lab):
    lab.launch()
    lab.sh("tmux new -d -s mine 'sleep 600'")
    lab.sh(f"rm {SOCKETS}/default")
    attach_and_detach(lab)

    lab.sh(f"rm -r {SOCKETS}")
    lab.launch(tag="next")
    assert sessions(lab) == ["mine", "train"]

    lab.sh(f"rm -r {SOCKETS}")
    assert lab.run("stop", "--json").json["state"] == "stopped"
    wait_for(lambda: sessions(lab) == ["mine"])


def test_a_newer_server_keeps_the_name_and_the_older_one_is_still_reached(lab):
    lab.launch()
    lab.sh("tmux new-window -d -t =train: 'tail -f /dev/null'")
    lab.sh(f"rm {SOCKETS}/default; tmux new -d -s newer 'sleep 600'")

    attach_and_detach(lab)
    assert sessions(lab) == ["newer"]
    assert "did not start: tail" in lab.launch(tag="next", code=1).err
    lab.launch(tag="next", flags=["--force"])
    assert lab.status("--tag", "tl")["state"] == "stopped"
    assert sessions(lab) == ["newer", "train"]


def test_attach_says_so_when_a_live_run_is_out_of_reach(lab):
    lab.launch()
    lab.env["TMUX_TMPDIR"], before = str(lab.folder / "tmp"), lab.env["TMUX_TMPDIR"]
    terminal = lab.terminal("attach")
    lab.env["TMUX_TMPDIR"] = before
    assert terminal.finish() == 3
    assert "is live, but no tmux server that answers has its pane" in terminal.text


@in_container
def test_a_server_with_a_tmp_of_its_own_has_lost_no_socket_of_ours(lab):
    private = f"mount -t tmpfs none $(dirname {SOCKETS}); tmux new -d -s service sleep\\ 600"
    lab.launch()
    lab.sh(f"unshare -m sh -ec '{private}'")
    lab.launch(tag="next")
    assert lab.sh(f"ls {SOCKETS}").split() == ["default"]
