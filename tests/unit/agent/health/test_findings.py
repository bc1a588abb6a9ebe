"""What the exit code and the machine add to a log's findings."""

from dflashctl.agent.health.findings import explain_failure
from dflashctl.agent.health.machine import with_machine_findings
from dflashctl.agent.health.supervisor_state import initial_state


def test_an_oom_kill_explains_a_sigkill_and_a_worker_that_vanished():
    supervision = initial_state(0) | {"oom_kills": 2}
    for found, code in (([], 137), ([], 1)):
        [killed] = explain_failure(found, code, supervision)
        assert (killed["id"], "2 OOM kills" in killed["message"]) == ("killed", True)
    [warning] = with_machine_findings([], supervision, "running")
    assert warning["id"] == "memory-pressure"


def test_an_exit_code_comes_with_the_jobs_last_complaint():
    supervision = initial_state(0) | {"full_disks": ["/dev/shm"]}
    [found] = explain_failure([], 2, supervision, "step=1\nerror: no data.jsonl\n  name it\n")
    assert found["message"] == "the command exited with code 2, saying: error: no data.jsonl"
