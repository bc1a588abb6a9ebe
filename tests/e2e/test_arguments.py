"""A run says what it ran, and can be repeated with it. No secret is stored for that."""

from tests.rig.kinds import in_container, on
from tests.rig.pair import Pair
from tests.rig.waiting import wait_for

SECRET = "hf_s3cret-from-the-laptop"
JOBS = {"eval": "python3 job.py say:evaluating"}


def ran(status):
    return [status[key] for key in ("job", "command", "args", "variables")]


def stored(lab, text):
    """The files that hold this text, other than the jobs' own logs."""
    files = (path for path in lab.folder.rglob("*") if path.is_file() and not path.is_symlink())
    return [path for path in files if path.suffix != ".log" and text.encode() in path.read_bytes()]


def test_arguments_jobs_and_variables_are_shown_compared_and_repeated(lab):
    lab.configure(jobs=JOBS)
    args = ["say:two words", "env:SEED", "exit:0"]
    first = lab.launch(*args, flags=["--env", "SEED=1 2"])
    assert "  added    job.py\n" in first.err
    assert "  args     'say:two words' env:SEED exit:0\n  env      'SEED=1 2'\n" in first.out

    lab.write("new.py", "")
    same = lab.run("launch", "--same-args", "--deploy", "--wait", "--json").json
    assert ran(same) == [None, "python3 job.py", args, {"SEED": "1 2"}]
    assert same["release"] not in first.out

    evaluated = lab.run("launch", "--job", "eval", "--wait", "--json", "--", "exit:0").json
    assert ran(evaluated) == ["eval", JOBS["eval"], ["exit:0"], {}]
    assert "evaluating" in lab.log()

    assert (
        "drops the arguments of run 2 of tl: --env 'SEED=1 2' -- 'say:two words' env:SEED exit:0\n"
        "  --same-args keeps a tag's last arguments; these come back with: "
        "dflashctl launch --from 2 --deploy\n"
    ) in lab.run("launch").err

    queued = lab.run("launch", "--after", "--tag", "next", "--wait", "--timeout", "0.1", code=4)
    assert "`dflashctl stop --queued --tag next` cancels it" in queued.out
    assert "warning" not in queued.out
    assert "has not started" in lab.run("logs", "--run", "5", code=2).err

    lab.write("newer.py", "")
    flags = ["--from", "1", "--deploy", "--tag", "b", "--session", "b", "--env", "SEED=3"]
    again = lab.run("launch", *flags, "--wait", "--json").json
    assert ran(again) == [None, "python3 job.py", args, {"SEED": "3"}]
    assert lab.file("runs/b/newer.py").exists()

    assert ran(lab.status("--run", "3")) == ran(evaluated)
    assert lab.run("diagnose", "--run", same["run"], "--json").json["run"] == same["run"]
    assert lab.run("logs", "--run", "2").out.endswith("\ntwo words\nSEED=1 2\n")
    assert lab.run("logs", "--tag", "b", "--json").json["text"] == lab.log("b")
    assert lab.run("diff", "2", "tl").out == (
        "old args: 'say:two words' env:SEED exit:0\nnew args: (none)\n"
        "old variables: 'SEED=1 2'\nnew variables: (none)\n"
        f"both have the files of release {same['release']}\n"
    )
    patch = lab.run("diff", "1", "b").out
    assert patch.startswith("old variables: 'SEED=1 2'\nnew variables: SEED=3\n")


def test_a_wait_for_a_job_that_does_not_step_times_out_and_the_job_goes_on(lab):
    lab.write(".gitignore", "train.bin\n")
    lab.write("train.bin", "data")
    lab.run("deploy")
    lab.run("deploy", "train.bin")
    flags = ["--tag", "tl", "--wait", "--timeout", "1s", "--json"]

    result = lab.run("launch", *flags, "--", "hold", code=4)

    assert (result.json["state"], result.json["timed_out"]) == ("running", True)
    assert "train.bin, deleted or ignored here: the next deploy removes it" in result.err
    assert "--deploy sends" not in result.err


@on("container-fabric")
def test_a_secret_in_a_variable_or_an_argument_is_repeated_and_resumed_but_never_stored(lab):
    lab.env["TOKEN"] = SECRET
    beside = ["--env", f"URL=https://{SECRET}@example.com", "--env", "TOKEN"]
    assert "--env URL=... would record a secret" in lab.launch(flags=beside, code=2).err
    flags = ["--env", "TOKEN", "--env", "SEED=1", "--json"]
    args = ["env:TOKEN", "env:SEED", f"say:<{SECRET}>", "hold"]
    printed = f"TOKEN={SECRET}\nSEED=1\n<{SECRET}>\n"
    first = lab.launch(*args, flags=flags).json
    assert first["args"][2] == "say:<***>"
    assert first["variables"] == {"TOKEN": "***", "SEED": "1"}
    lab.wait_for_log(printed)
    assert lab.run("logs").out.endswith("TOKEN=***\nSEED=1\n<***>\n")

    lab.env["TOKEN"] = "another-token"
    refused = lab.run("launch", "--same-args", code=1).err
    assert "argument 3 (say:<***>) held a secret, which was not stored" in refused
    del lab.env["TOKEN"]
    assert "export TOKEN=" in lab.run("launch", "--from", "1", code=2).err
    assert ran(lab.status()) == ran(first)

    lab.env["TOKEN"] = SECRET
    assert ran(lab.run("launch", "--from", "1", "--json").json) == ran(first)
    lab.wait_for_log(printed)
    lab.put("keys.txt", "KEY=from-the-env-file\n")
    lab.configure(env_file="/workspace/keys.txt")
    lab.run("launch", "--after", "--tag", "next", "--", "say:from-the-env-file", "exit:0")
    lab.pve.reboot_container()
    lab.wait_for_state("lost")
    del lab.env["TOKEN"]
    assert "it took TOKEN from the laptop" in lab.run("resume", "--json", code=1).out
    lab.env["TOKEN"] = SECRET
    resumed, queued = lab.run("resume", "--json").json["resumed"]
    assert ran(resumed) == ran(first)
    lab.wait_for_log(printed)
    lab.run("stop", "--tag", "tl")
    lab.wait_for_log("\nfrom-the-env-file\n", "next")
    assert queued["args"] == ["say:***", "exit:0"]
    assert stored(lab, SECRET) == []
    assert stored(lab, "from-the-env-file") == [lab.file("keys.txt")]


@in_container
def test_a_group_repeats_its_arguments_and_names_a_run_by_the_first_members_number(lab):
    pair = Pair(lab)
    pair.configure(jobs=JOBS, b={"jobs": {"eval": "python3 job.py say:helping"}})
    lab.launch("exit:0", tag="alone", flags=["-H", "a"])
    lab.launch("env:SEED", "hold", flags=["--job", "eval", "--env", "SEED=7"])
    again = lab.run("launch", "--same-args", "--wait", "--timeout", "1", "--json", code=4).json
    assert [member["args"] for member in again["members"]] == [["env:SEED", "hold"]] * 2
    wait_for(lambda: all("SEED=7" in pair.log(member) for member in "ab"))

    members = lab.status("--run", "2")["members"]
    assert [(one["run"][0], one["state"]) for one in members] == [
        ("2", "stopped"),
        ("1", "stopped"),
    ]
    lines = [line for line in lab.run("logs", "--run", "3").out.splitlines() if "pid" not in line]
    assert lines == ["a | evaluating", "a | SEED=7", "b | helping", "b | SEED=7"]
    assert "is not a group's" in lab.run("logs", "--run", "1", code=2).err
    assert "cannot use --need-gpus" in lab.run("launch", "--need-gpus", "1", code=2).err
