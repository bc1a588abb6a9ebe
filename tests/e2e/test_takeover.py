"""A tmux session that this workspace did not start."""

import shlex

from tests.rig.kinds import in_container, on_three_hosts
from tests.rig.lab import CLI
from tests.rig.waiting import wait_for


def prepare_by_hand(lab):
    lab.run("deploy")
    lab.put(f"{lab.scratch}/job.py", (lab.project / "job.py").read_text())
    return f"cd {lab.scratch}; python3 job.py checkpoint strays"


@on_three_hosts
def test_taking_over_from_the_one_liner(lab):
    job = prepare_by_hand(lab)
    lab.sh(f"tmux new -d -s train '{job} > {lab.workspace}/train_tl.log 2>&1; sleep 600'")
    lab.wait_for_log("step=")
    old = lab.pids()

    refused = lab.run("launch", "--tag", "tl", code=1).err
    assert "holds what dflashctl did not start" in refused
    assert "python3 job.py" in refused
    assert "--force" in refused
    assert all(map(lab.alive, old))

    lab.run("launch", "--tag", "tl", "--force", "--wait")

    # The third stray shed both its parent and its variables, so nothing ties it to the pane.
    assert [pid for pid in old[:3] if lab.alive(pid)] == []
    assert lab.file(f"{lab.scratch}/checkpoint").read_text() == "saved"
    [kept] = lab.file("logs").iterdir()
    assert f"pid {old[0]}\n" in kept.read_text()


def test_a_job_typed_into_a_shell_and_piped_to_tee_keeps_its_checkpoint(lab):
    job = prepare_by_hand(lab)
    lab.sh("tmux new -d -s train 'bash --norc'")
    lab.sh(f"tmux send-keys -t =train: '{job} 2>&1 | tee {lab.workspace}/train_tl.log' Enter")
    lab.wait_for_log("step=")

    result = lab.run("launch", "--tag", "tl", "--force")

    assert (lab.home / "checkpoint").read_text() == "saved"
    assert "killing" not in result.err


def test_a_terminal_is_asked(lab):
    lab.run("deploy")
    lab.sh("tmux new -d -s train 'sleep 600'")
    for answer, code, sessions in (("n", 1, "sleep"), ("y", 0, "supervise")):
        terminal = lab.terminal("launch", "--tag", "tl")
        terminal.expect("Replace it and launch? [y/N]")
        terminal.type(f"{answer}\n")
        assert terminal.finish() == code
        assert sessions in lab.sh("tmux list-panes -t =train: -F '#{pane_start_command}'")


def test_another_workspaces_run_is_foreign(lab):
    lab.launch("checkpoint", flags=["--wait"])
    lab.configure(workspace=f"{lab.home}/second")
    assert "runs tl of another workspace" in lab.launch(code=1).err
    lab.launch(flags=["--force"])
    lab.configure(workspace=None)
    assert lab.status()["state"] == "stopped"
    assert lab.file("runs/tl/checkpoint").exists()


def test_a_window_opened_beside_our_run_takes_a_confirmation(lab):
    lab.launch()
    lab.sh("tmux new-window -d -t =train: 'tail -f /dev/null'")
    assert "did not start" in lab.launch(code=1).err
    lab.run("stop")
    assert "tail" in lab.sh("tmux list-panes -s -t =train: -F '#{pane_start_command}'")


def test_launch_refuses_to_stop_the_session_that_it_runs_in(lab):
    lab.run("deploy")
    said = lab.home / "said"
    command = f"{shlex.join(CLI)} launch --tag tl --force 2>{said}.new; mv {said}.new {said}"
    lab.sh(f"tmux new -d -s train -c {lab.project} '{command}'")
    wait_for(said.exists)
    assert "runs inside what it would stop" in said.read_text()


@in_container
def test_a_start_script_does_not_run_on_to_its_next_line(lab):
    script = f"{prepare_by_hand(lab)} > /workspace/train_tl.log\nrm checkpoint\n"
    lab.put("/root/start.sh", script)
    lab.sh("tmux new -d -s train 'bash /root/start.sh'")
    lab.wait_for_log("step=")
    assert "killing" not in lab.run("launch", "--tag", "tl", "--force").err
    assert lab.file("/root/checkpoint").exists()


def test_a_run_whose_session_was_renamed_is_left_alone(lab):
    lab.launch(tag="a")
    lab.sh("tmux rename-session -t =train: keep")
    lab.launch(tag="b")
    assert lab.status("--tag", "a")["state"] == "running"


def test_a_script_that_kills_its_own_session_fails_the_launch(lab):
    lab.configure(command="tmux kill-session -t =train:; sleep 600")
    assert "remove its tmux lines" in lab.launch(flags=["--wait"], code=1).out
