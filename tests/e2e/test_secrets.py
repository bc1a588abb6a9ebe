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
