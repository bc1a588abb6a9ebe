"""Values from the laptop's environment reach the job, and show nowhere else."""

from tests.rig.kinds import on_both_transports

SECRET = "hf_s3cret-from-the-laptop"


@on_both_transports
def test_a_secret_reaches_the_job_and_is_nowhere_else_even_queued_and_with_v(lab):
    def visible():
        lab.env["TOKEN"] = "another"  # so that nothing masks it
        inside = lab.sh(
            "cat /proc/[0-9]*/cmdline /proc/$(tmux display -p '#{pid}')/environ; tmux show-env -g;"
            "for s in $(tmux ls -F '#S'); do tmux show-env -t =$s:; tmux capture-pane -pt =$s:;"
            "tmux list-panes -t =$s: -F '#{pane_start_command}'; done",
            check=False,
        )
        lab.env["TOKEN"] = SECRET
        return inside + lab.pve.run("sh", "-c", "cat /proc/[0-9]*/cmdline; true")

    lab.env["TOKEN"] = SECRET
    lab.configure(env={"HF_TOKEN": "${TOKEN}"}, notify="cat >/dev/null")
    lab.write("uses.py", "import os\nprint(os.environ['HF_TOKEN'][::-1])\nimport job\n")
    lab.configure(command="python3 uses.py")
    runs = [lab.launch("hold", "exit:0", flags=["-v"])]
    runs += [lab.launch("exit:0", tag="next", flags=["--after", "-v"])]
    runs += [lab.run("-v", "exec", "--", "true"), lab.run("doctor", "-v", code=None)]
    seen = visible()
    assert "wait 2-" in seen
    lab.release_job()
    lab.wait_for_state("succeeded", tag="next")

    assert SECRET[::-1] in lab.log()
    assert SECRET[::-1] in lab.log("next")
    for shown in ("pct exec 200 -- python3", "pct push 200", "tmux new-session"):
        assert shown in runs[0].err
    assert SECRET not in seen + "".join(run.out + run.err for run in runs)
    files = (path for path in lab.folder.rglob("*") if path.is_file() and not path.is_symlink())
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


def test_a_secret_is_masked_wherever_the_host_reports_it_but_not_in_raw_bytes(lab):
    lab.env["TOKEN"] = SECRET
    lab.configure(env={"HF_TOKEN": "${TOKEN}"}, command="python3 leaks.py")
    lab.write(
        "leaks.py",
        "import os, threading, time\n"
        "token = os.environ['HF_TOKEN']\n"
        "open('note', 'w').write(token)\n"
        "threading.Thread(target=time.sleep, args=(600,), name=token).start()\n"
        "print('step=1 loss=1', token)\n"
        "threading.Thread(target=lambda: 1 / 0, name=token).start()\n",
    )
    lab.launch(flags=["--wait"], code=None)
    lab.wait_for_state("degraded")
    for command in ("stacks", "status", "diagnose", "runs", "top --once", "watch --once", "stop"):
        printed = lab.run(*command.split(), "--json", code=None).out
        assert ("***" in printed, SECRET in printed) == (True, False), command

    assert lab.run("exec", "--", "cat", "note").out == SECRET
    lab.run("pull", "note")
    assert (lab.project / "outputs/tl/note").read_text() == SECRET


def test_a_secret_that_is_an_ordinary_word_corrupts_no_name(lab):
    words = {"A": "baseline", "B": "succeeded", "C": "project", "D": "model.bin"}
    lab.env |= words
    lab.configure(env={name: f"${{{name}}}" for name in words})
    lab.write("baseline.py", "")
    lab.launch("write:model.bin", "say:baseline", "exit:0", tag="baseline", flags=["--wait"])
    lab.file("runs/baseline/model.bin").unlink()

    again = lab.run("launch", "--from", "baseline", "--wait", "--json").json

    assert (again["tag"], again["state"]) == ("baseline", "succeeded")
    assert again["dir"] == str(lab.file("runs/baseline"))
    assert lab.log("baseline").endswith("\nbaseline\n")
    assert "\n***\n" in lab.run("watch", "--once").out
    assert lab.run("pull", "--json").json["fetched"] == ["model.bin"]
    assert lab.run("diff", "--json").json["files"] == []


def test_doctor_masks_a_secret_in_a_path_and_setup_plans_with_the_real_path(lab):
    lab.env["FOLDER"] = "/usr/bin"
    lab.configure(env={"A": "${FOLDER}"}, python="/usr/bin/python3")
    checks = lab.run("doctor", "--json", code=None).json["checks"]
    assert "at ***/python3" in next(one["message"] for one in checks if one["id"] == "python")
    assert "/usr/bin" not in str(checks)
    assert lab.run("setup", "--dry-run", "--json").json["python"] == "/usr/bin/python3"
