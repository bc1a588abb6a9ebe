"""`launch --after`."""

from tests.rig.kinds import here_and_in_container, in_container
from tests.rig.waiting import wait_for


def queue(lab, tag, *job_arguments):
    return lab.launch(*job_arguments, tag=tag, flags=["--after", "--json"]).json


def states(lab):
    return {run["tag"]: run["state"] for run in lab.run("runs", "--json").json["runs"]}


@here_and_in_container
def test_a_sweep_runs_in_turn_each_with_the_release_of_its_time(lab):
    lab.launch("hold", "exit:1", tag="a")
    lab.write("lr.txt", "1")
    b = queue(lab, "b", "hold", "exit:0")
    lab.write("lr.txt", "2")
    c = queue(lab, "c", "say:hello", "steps:2", "exit:0")
    lab.write("lr.txt", "3")
    lab.run("deploy")

    assert states(lab) == {"c": "queued", "b": "queued", "a": "running"}
    assert c["findings"][0]["message"] == "it waits for the queued launch of b"
    assert lab.status()["tag"] == "a"
    assert not lab.file("runs/b").exists()
    watch = lab.start("watch", "--tag", "c")
    wait_for(lambda: "queued" in watch.err)

    lab.release_job("a")  # a failure lets the next one start too
    started = lab.wait_for_state("running", tag="b")
    assert (started["run"], started["release"]) == (b["run"], b["release"])
    assert states(lab) == {"c": "queued", "b": "running", "a": "failed"}
    assert "train" in lab.sh("tmux ls -F '#S'").split()
    lab.release_job("b")

    assert "hello" in watch.finish().out
    assert states(lab) == {"c": "succeeded", "b": "succeeded", "a": "failed"}
    assert [lab.file(f"runs/{tag}/lr.txt").read_text() for tag in "bc"] == ["1", "2"]


def test_with_a_free_session_it_starts_at_once(lab):
    assert queue(lab, "a")["state"] == "running"


def test_stop_cancels(lab):
    lab.launch(tag="a")
    for tag in "bcde":
        queue(lab, tag)
    assert "--queued" in lab.run("stop", code=2).err

    assert lab.run("stop", "--tag", "b", "--json").json["cancelled"] == ["b"]
    assert lab.status("--tag", "b")["state"] == "stopped"
    lab.run("stop", "--tag", "a")
    lab.wait_for_state("running", tag="c")
    assert lab.run("stop", "--session", "train", "--json").json["cancelled"] == ["d", "e"]

    assert set(states(lab).values()) == {"stopped"}
    assert [path.name for path in sorted(lab.file("runs").iterdir())] == ["a", "c"]
    assert lab.status()["tag"] == "c"


def test_a_plain_launch_jumps_the_queue_which_then_goes_on(lab):
    lab.launch(tag="a")
    queue(lab, "b", "say:second")
    lab.launch("hold", "exit:0", tag="urgent")
    assert states(lab) == {"urgent": "running", "b": "queued", "a": "stopped"}
    lab.release_job("urgent")
    lab.wait_for_state("running", tag="b")
    assert lab.status()["tag"] == "b"


def test_it_waits_for_a_session_typed_by_hand(lab):
    lab.sh("tmux new -d -s train 'sleep 600'")
    assert "tmux session train" in queue(lab, "a")["findings"][0]["message"]
    assert "sleep" in lab.sh("tmux list-panes -t =train: -F '#{pane_start_command}'")
    lab.sh("tmux kill-session -t =train:")
    lab.wait_for_state("running", tag="a")


def test_a_check_that_fails_at_its_turn_is_recorded_and_the_next_goes_on(lab):
    lab.launch("hold", "exit:0", tag="a")
    data = lab.put(f"{lab.home}/data", "")
    lab.configure(links={"data": str(data)})
    queue(lab, "b")
    lab.configure(links={})
    queue(lab, "c")
    data.unlink()
    lab.release_job("a")
    lab.wait_for_state("running", tag="c")
    [finding] = lab.run("status", "--tag", "b", "--json", code=1).json["findings"]
    assert finding["id"] == "not-started"
    assert "the link data points to" in finding["message"]


@in_container
def test_a_reboot_loses_the_queue_and_from_repeats_it(lab):
    lab.launch(tag="a")
    queue(lab, "b", "say:mine")
    lab.pve.reboot_container()
    assert states(lab) == {"b": "lost", "a": "lost"}
    lab.run("launch", "--from", "b", "--after")
    assert "mine" in lab.log("b")
