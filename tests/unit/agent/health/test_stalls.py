"""Stalls, restarts and the machine's part in a failure, on a clock that the test turns."""

from types import SimpleNamespace

import pytest

from dflashctl.agent.health.findings import of_a_failure, of_the_machine
from dflashctl.agent.health.stalls import StallWatch, allowance
from dflashctl.agent.health.supervisor_state import unsupervised
from dflashctl.agent.logs.analyzer import Health
from dflashctl.agent.logs.diagnosis import finding, is_degraded
from dflashctl.agent.logs.progress_tracker import Pace
from dflashctl.agent.supervisor.restarts import Restarts
from dflashctl.agent.system.resources import Memory, memory_cgroup, read_memory

MINUTE = 60


class Job:
    """It records how long it had been quiet when each stall was first called."""

    def __init__(self, stall_after=None):
        self.now, self.cpu, self.step = 1000.0, 0.0, 0
        self.health, self.stall_after, self.stalls = Health(), stall_after, []
        self.stall, self.flushing = None, False
        process = SimpleNamespace(
            effort=lambda: (self.cpu, 0), waits_for_a_device=lambda: self.flushing
        )
        self.watch = StallWatch(lambda: [process], self.now)

    def wait(self, seconds, busy, says=None):
        for second in range(1, seconds + 1):
            self.now, self.cpu = self.now + 1, self.cpu + busy
            if says:
                self.health.feed(says.format(second), self.now)
            allowed = allowance(self.health.pace, 1000, self.stall_after, troubled=False)
            stall = self.watch.check(self.health.pace, allowed, self.now)
            if stall and not self.stall:
                self.stalls.append(second)
            self.stall = stall
        return self

    def train(self, steps, every=1):
        for _ in range(steps):
            self.wait(every, busy=True)
            self.step += 1
            self.health.feed(f"step={self.step}/999 loss=2\n", self.now)
        return self


def test_loading_compiling_evaluations_and_checkpoints_are_no_stall():
    job = Job().wait(8 * MINUTE, busy=False).train(1).wait(20 * MINUTE, busy=True)
    for pause in (9, 9, 20, 25):
        job.train(50).wait(pause * MINUTE, busy=True)
    assert job.stalls == []


def test_a_job_that_sleeps_is_stalled_after_a_minute_though_its_log_chatters():
    assert Job().train(10).wait(5 * MINUTE, busy=False, says="alive {}\n").stalls == [MINUTE]


def test_a_job_that_spins_is_stalled_after_ten_minutes():
    job = Job().train(1).wait(20 * MINUTE, busy=True).train(10).wait(30 * MINUTE, busy=True)
    assert job.stalls == [10 * MINUTE]


def test_a_slow_job_gets_five_of_its_own_steps():
    job = Job().train(10, every=6 * MINUTE).wait(60 * MINUTE, busy=True)
    assert job.stalls == [30 * MINUTE]


def test_a_pause_that_ended_is_learned():
    job = Job()
    for _ in range(3):
        job.train(10).wait(100, busy=False)
    assert job.stalls == [MINUTE]


def test_an_evaluations_bar_is_a_sign_of_life():
    evaluation = "\rEvaluating:  1%|#| {}/9999 [00:01<09:00, 1.00it/s]\r"
    assert Job().train(10).wait(30 * MINUTE, busy=True, says=evaluation).stalls == []


def test_the_last_step_is_followed_by_a_long_save():
    assert Job().train(999).wait(25 * MINUTE, busy=True).stalls == []


def test_a_busy_job_that_never_showed_progress_is_only_suspected():
    job = Job().wait(60 * MINUTE, busy=True, says="working\n").wait(40 * MINUTE, busy=True)
    assert (job.stalls, job.stall["certain"]) == ([30 * MINUTE], False)


def test_stall_after_holds_once_the_job_steps_and_before_that_only_if_it_sleeps():
    assert Job(20).wait(8 * MINUTE, busy=True).train(1).wait(MINUTE, busy=True).stalls == [20]
    assert Job(20).wait(MINUTE, busy=False).stalls == [20]


def test_a_machine_that_was_frozen_has_not_stalled():
    job = Job().train(10)
    job.now += 60 * MINUTE
    assert job.wait(30, busy=False).stalls == []


def test_a_checkpoint_that_waits_for_the_disk_is_at_work():
    job = Job().train(10)
    job.flushing = True
    assert job.wait(11 * MINUTE, busy=False).stalls == [10 * MINUTE]


def test_a_batch_number_that_repeats_beside_a_new_loss_is_progress():
    assert Job().wait(40 * MINUTE, busy=True, says="Batch 0, Loss: 4.{}1\n").stalls == []


def test_one_line_at_the_start_does_not_make_unknown_steps_a_stall():
    job = Job().wait(1, busy=True, says="Resuming at step=1000\n")
    assert job.wait(40 * MINUTE, busy=True, says="update {} nll 2.1\n").stalls == []


def test_the_pause_between_a_bar_and_the_first_step_is_not_learned():
    job = Job().wait(20, busy=True, says="\r 5%|#| {}/20 [00:01<00:19, 1.00it/s]\r")
    job.wait(8 * MINUTE, busy=True).train(20)
    assert job.wait(5 * MINUTE, busy=False).stalls == [MINUTE]


@pytest.mark.parametrize(
    "line", ["\rEpoch 0: 1%|#| {}/5001 [00:01<09:00, 1.0it/s, loss=nan]\r", "[rank{}] loss=nan\n"]
)
def test_a_nan_with_no_step_of_its_own_must_last_a_minute(line):
    job = Job().wait(50, busy=True, says=line)
    assert not is_degraded(job.health)
    assert is_degraded(job.wait(20, busy=True, says=line).health)


@pytest.mark.parametrize(
    "line",
    [
        'Exception in thread "main" java.lang.NullPointerException    at Main.main(Main.java:4)',
        "generated: how to catch an Exception in thread pools:",
    ],
)
def test_sample_text_kills_no_thread(line):
    assert not is_degraded(Job().train(3).wait(1, busy=True, says=line + "\n").train(3).health)


def test_no_secret_stays_in_what_is_recorded():
    health = Health(secrets=["hunter2hunter2"])
    health.feed("eval loss=1.2 pushed with hunter2hunter2\n", 1)
    health.feed("upload with hunter2hunter2 failed: Traceback (most recent call last):\n", 2)
    health.feed("Exception in thread hunter2hunter2:\n", 3)
    assert "hunter2" not in repr([health.pace, health.tracebacks, health.troubles])


def refusals(most, *attempts, oom_kills=0):
    """For each attempt, given as its errors and its last step, why no restart follows."""
    restarts, supervision = Restarts(most), unsupervised(0) | {"oom_kills": oom_kills}
    for kinds, step in attempts:
        errors = [finding(kind, "") for kind in kinds.split()]
        yield restarts.refusal(errors, Pace(step=step, headway=step), supervision), restarts.delay()
        supervision["restarts"].append(errors[0]["id"])


@pytest.mark.parametrize(
    ("kinds", "cured"),
    [
        *((kinds, True) for kinds in ("stalled", "killed", "fx-trace-race cuda-oom exception")),
        *((kinds, False) for kinds in ("exception", "exit-code", "diverged")),
        ("device-assert nccl-timeout", False),
        ("thread-died bad-checkpoint", False),
    ],
)
def test_only_what_a_restart_can_cure_is_restarted(kinds, cured):
    [(refusal, _)] = refusals(3, (kinds, 5))
    assert (refusal is None) == cured


def test_an_oom_kill_is_not_restarted():
    [(refusal, _)] = refusals(3, ("killed", 5), oom_kills=1)
    assert "ran out of RAM" in refusal


def test_an_illegal_access_is_restarted_once():
    found = [refusal for refusal, _ in refusals(9, ("illegal-access", 5), ("illegal-access", 50))]
    assert found == [None, "illegal-access came back after a restart"]


def test_restarts_back_off_and_give_up_unless_the_job_gets_further():
    found = list(refusals(99, *(("stalled", step) for step in (5, 5, 0, 9, 9, 9, 9))))
    assert [delay for _, delay in found] == [2, 4, 8, 2, 4, 8, 16]
    assert [refusal for refusal, _ in found] == [None] * 6 + [
        "3 restarts in a row got no further than before"
    ]


def test_an_oom_kill_explains_a_sigkill_and_a_worker_that_vanished():
    supervision = unsupervised(0) | {"oom_kills": 2}
    for found, code in (([], 137), ([], 1)):
        [killed] = of_a_failure(found, code, supervision)
        assert (killed["id"], "2 OOM kills" in killed["message"]) == ("killed", True)
    assert [found["id"] for found in of_the_machine([], supervision)] == ["memory-pressure"]


def test_an_exit_code_comes_with_the_jobs_last_complaint():
    supervision = unsupervised(0) | {"full_disks": ["/dev/shm"]}
    [found] = of_a_failure([], 2, supervision, "step=1\nerror: no data.jsonl\n  name it\n")
    assert found["message"] == "the command exited with code 2, saying: error: no data.jsonl"


def test_the_files_of_both_versions_of_cgroups(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "memory.events").write_text("low 0\nhigh 40\nmax 0\noom 3\noom_kill 3\n")
    (tmp_path / "a/memory.events").write_text("high 2\noom_kill 1\noom_group_kill 0\n")
    (tmp_path / "a/b/memory.pressure").write_text("some avg10=9.00\nfull avg10=2.50 avg60=0\n")
    memory = read_memory(memory_cgroup("0::/a/b\n", tmp_path))
    assert memory == Memory(oom_kills=1, throttled=42, waiting_percent=2.5)
    assert (memory.starved_since(Memory()), memory.starved_since(memory)) == (True, False)

    (tmp_path / "memory/job").mkdir(parents=True)
    (tmp_path / "memory/job/memory.oom_control").write_text("oom_kill_disable 0\noom_kill 7\n")
    assert read_memory(memory_cgroup("4:memory:/job\n0::/\n", tmp_path)) == Memory(oom_kills=7)
