"""When a silence counts as a stall, on a clock that the test turns."""

from types import SimpleNamespace

from dflashctl.agent.health.evidence import Evidence
from dflashctl.agent.health.observations import Observations
from dflashctl.agent.health.stalls import StallWatch, allowance
from dflashctl.agent.logs.analyzer import LogAnalyzer

MINUTE = 60


class Job:
    """It records how long it had been quiet when each stall was first called."""

    def __init__(self, stall_after=None):
        self.now, self.cpu, self.step = 1000.0, 0.0, 0
        self.analyzer, self.stall_after, self.stalls = LogAnalyzer(), stall_after, []
        self.stall, self.flushing, self.waking = None, False, False
        self.seen = Observations()
        self.evidence = Evidence(self.analyzer, self.seen)
        process = SimpleNamespace(
            usage=lambda: (self.cpu, 0),
            waits_for_a_device=lambda: self.flushing,
            open_files=set,
            wake_ups=lambda: self.now if self.waking else 0,
        )
        self.watch = StallWatch(lambda: [process], self.now)

    def wait(self, seconds, busy, says=None):
        for second in range(1, seconds + 1):
            self.now, self.cpu = self.now + 1, self.cpu + busy
            if says:
                self.analyzer.feed(says.format(second), self.now)
            allowed = allowance(self.evidence, 1000, self.stall_after, after_error=False)
            stall = self.watch.check(self.evidence, allowed, self.now)
            if stall and not self.stall:
                self.stalls.append(second)
            self.stall = stall
        return self

    def train(self, steps, every=1):
        for _ in range(steps):
            self.wait(every, busy=True)
            self.step += 1
            self.analyzer.feed(f"step={self.step}/999 loss=2\n", self.now)
        return self

    def optimize(self, steps):
        """Steps that only the hook sees."""
        for _ in range(steps):
            self.wait(1, busy=True)
            self.seen.step, self.seen.counter = (self.seen.step or 0) + 1, "optimizer"
            self.seen.arrive(self.now)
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


def test_a_job_may_log_its_first_steps_and_then_each_hundredth():
    job = Job()
    job.waking = True
    job.train(10).wait(89, busy=False)
    job.step = 99
    assert job.train(1).wait(99, busy=False).stalls == []
    job = Job()
    job.waking = True
    assert job.train(10).wait(5 * MINUTE, busy=False).stalls == [120]


def test_a_job_that_prints_nothing_is_stalled_a_minute_after_its_last_optimizer_step():
    job = Job().optimize(10).wait(5 * MINUTE, busy=False)
    assert (job.stalls, job.stall["certain"]) == ([MINUTE], True)
    assert "after step 10;" in job.stall["message"]


def test_bursts_of_optimizer_steps_may_be_far_apart():
    assert Job().optimize(10).wait(25 * MINUTE, busy=True).optimize(10).stalls == []


def test_busy_work_after_the_optimizers_last_step_is_only_suspected_while_it_prints():
    job = Job().optimize(10).wait(40 * MINUTE, busy=True, says="wrote a sample\n")
    assert (job.stalls, job.stall["certain"]) == ([30 * MINUTE], False)


def test_so_is_idle_work_such_as_calls_to_a_server():
    job = Job().optimize(10).wait(5 * MINUTE, busy=False, says="judged an answer\n")
    assert (job.stalls, job.stall["certain"]) == ([MINUTE], False)


def test_output_after_the_last_step_does_not_hide_a_hang():
    job = Job().train(999).wait(15 * MINUTE, busy=False, says="waiting for the server\n")
    assert (job.stalls, job.stall["certain"]) == ([10 * MINUTE], True)


def test_an_idle_stage_after_the_training_is_stopped_only_once_it_is_silent():
    job = Job().train(10)
    job.seen.trainer_ended = True
    job.wait(11 * MINUTE, busy=False, says="the judge has answered\n")
    assert (job.stalls, job.stall["certain"]) == ([10 * MINUTE], False)
    assert job.wait(12 * MINUTE, busy=False).stall["certain"]
