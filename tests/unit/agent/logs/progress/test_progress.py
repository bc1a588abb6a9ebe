"""The step, the loss and the metrics that are read from a log's text."""

import pytest

from dflashctl.agent.common.messages import MAX_METRICS
from dflashctl.agent.logs.analyzer import LogAnalyzer
from dflashctl.config.values import parse_progress_pattern
from tests.unit.agent.logs.progress.formats import FORMATS, bar, tracked, written

STEPS = written("step=<S>/900 loss=<L>", range(891, 896))


def progress(text, pattern=None):
    return tracked(text, pattern).progress


def stated(text, pattern=None):
    return tuple(map(progress(text, pattern).get, ("step", "total_steps", "loss", "tokens_per_s")))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("step=12/400 loss=5.1234 acc=0.123 lr=6.0e-04 tok/s=1234", (12, 400, 5.1234, 1234)),
        ("[rank0]: step=7 val_loss=9 1.2K tok/s", (7, None, None, 1200)),
        ("step: 10  loss:  8.5  grad_norm: 1.0  tps: 1,234", (10, None, 8.5, 1234)),
        ("iter 10: loss 3.25, time 120.00ms", (10, None, 3.25, None)),
        ("step 1000: train loss 3.5, val loss 3.75", (1000, None, 3.5, None)),
        (" iteration   42/  200 | lm loss: 4.5E+00 |", (42, 200, 4.5, None)),
        ("{'loss': '0.15', 'epoch': '0.08'}", (None, None, 0.15, None)),
        ('{"step": 3, "loss": 1.5, "tokens_per_s": 90}', (3, None, 1.5, 90)),
        ("Epoch [1/5], Step [100/600], Loss: 0.25", (100, 600, 0.25, None)),
        ("batch=32 ms/step: 12 step=5 loss=2", (5, None, 2, None)),
        ("epoch 1 batch 7/90 loss 2", (7, 90, 2, None)),
        ("batch=32 loss=2", (None, None, 2, None)),
        ("step=3 loss=nan", (3, None, None, None)),
        (bar(1, 2), (1, 2, None, None)),
        (bar(320, 5001, "Epoch 0", "v_num=3, train_loss=2.6"), (320, 5001, 2.6, None)),
        (bar(9, None, "train"), (9, None, None, None)),
    ],
)
def test_a_progress_line(line, expected):
    assert stated(line) == expected


@pytest.mark.parametrize(
    "line",
    [
        "Step 1: downloading the model",
        "Namespace(warmup_step=100, max_steps=400)",
        "    loss = 0.0",
        "loss information is logged every step",
        "held-out: loss 4.1 acc 0.2",
        "held-out: step=40 loss=4.1",
        "skipped step 7: the loss is not finite",
        "batch 2 of the data has step=1.5",
        "{'eval_loss': 0.5, 'epoch': 1.0}",
        "{'lr': 0.1, 'epochs': 3, 'aux_loss': 0.5}",
        "wandb:   train/loss 0.5",
        "Gradient Accumulation steps = 4",
        "9000/9000 [==========] - 0s 0us/step",
        "{'train_runtime': 9.0, 'train_loss': 0.5}",
        bar(1, 2, "Loading checkpoint shards"),
        bar(1, 2, "Validation DataLoader 0", "loss=3"),
        bar(500, 1000, "Generating train split", unit=" examples"),
        bar(500, 900, unit="B", unit_scale=True),
    ],
)
def test_no_progress_line(line):
    assert stated(line) == (None, None, None, None)


def test_a_line_that_says_less_erases_nothing_but_a_nan_does():
    text = "step=4/9 loss=2.5 tok/s=10\nsaved step=5"
    assert stated(text) == (5, 9, 2.5, 10)
    assert stated(text + "\nstep=6/9 loss=nan") == (6, 9, None, 10)


@pytest.mark.parametrize("rows", [50, 500])
def test_the_hugging_face_trainers_bar_gives_the_step_and_its_evaluations_does_not(rows):
    text = bar(10, 100) + "\r{'loss': 1.5, 'epoch': 0.1}\n" + bar(10, 100) + "\n"
    assert stated(text + "".join(bar(n, rows) for n in range(40))) == (10, 100, 1.5, None)


@pytest.mark.parametrize(
    ("line", "rate", "left"),
    [
        (bar(20, 100), 2, 40),
        ("\r 20%|##  | 20/100 [01:20<05:20,  4.00s/it]", 0.25, 320),
        ("iter 10: loss 3.25, time 125.00ms", 8, None),
        (" iteration 42/ 200 | elapsed time per iteration (ms): 500.0 | lm loss: 4.5 |", 2, 79),
    ],
)
def test_rate_and_time_left_as_the_line_states_them(line, rate, left):
    assert (progress(line)["steps_per_s"], progress(line)["eta_seconds"]) == (rate, left)


def test_rate_and_time_left_by_the_clock_follow_a_change_of_pace():
    analyzer = LogAnalyzer()
    for step in range(1, 401):
        analyzer.feed(f"step={step}/1000 loss=1\n", step if step < 200 else 4 * step - 600)
    assert (analyzer.tracker.progress["steps_per_s"], analyzer.tracker.progress["eta_seconds"]) == (
        0.25,
        2400,
    )


def test_a_pattern_of_the_users_own_replaces_the_known_shapes():
    pattern = r"upd (?P<step>[\d,]+) of (?P<total>\S+) nll (?P<loss>\S+)(?: (?P<tokens_per_s>\S+))?"
    assert stated("upd 1,200 of 9k nll 2.5 3K\nstep=1 loss=9", pattern) == (1200, 9000, 2.5, 3000)
    assert stated("upd 1 of all nll none", pattern) == (1, None, None, None)


@pytest.mark.parametrize(
    ("pattern", "said"), [("upd", "needs a group"), ("(?P<steps>1)", "'steps'"), ("(", "regular")]
)
def test_a_pattern_that_cannot_work_is_refused(pattern, said):
    with pytest.raises(ValueError, match=said):
        parse_progress_pattern(pattern)


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_a_format_gives_its_step_and_loss_and_shows_a_nan(form):
    healthy = written(form, range(11, 18))
    tracker = tracked(healthy)
    assert (tracker.step, tracker.progress["loss"], tracker.bad_losses) == (17, 2.17, 0)
    diverged = healthy + written(form, range(18, 24), "nan")
    tracker = tracked(diverged)
    assert (tracker.step, tracker.progress["loss"], tracker.bad_losses) == (23, None, 6)
    assert tracked(diverged + written(form, [24])).bad_losses == 0


@pytest.mark.parametrize(
    ("form", "count"),
    [
        ("iteration <S>/90 | loss scale: 1.0 | grad norm: nan | number of nan iterations: 0", 6),
        ("step:<S> - critic/vf_loss:0.5 - actor/pg_loss:nan", 6),
        ("[0/5][<S>/90] Loss_D: inf Loss_G: 0.5", 6),
        ("step=<S> loss=2.5 grad_norm=nan", 0),
        ("step=<S> loss=2.5\nstep=<S> grad_norm=nan", 0),
        ("max_grad_norm: inf", 0),
        ("step=<S> loss=2.5 val_loss=nan best_loss=inf", 0),
        ("step <S>/90 | loss 2.5 (+nanz)| norm 1.5 (+nanz)", 0),
    ],
)
def test_a_nan_beside_the_loss_counts_only_where_the_line_has_no_loss(form, count):
    assert tracked(written(form, range(1, 7))).bad_losses == count


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("step=3 loss=2 acc=0.5 1.2K tok/s", {"loss": 2, "acc": 0.5, "tok/s": 1200}),
        ("t.py:12 iter 3 | lm loss: 2 | grad norm: nan", {"lm_loss": 2, "grad_norm": None}),
        ("step=3 loss=2\nheld-out: loss 4 acc 0.25", {"loss": 2, "val_loss": 4, "val_acc": 0.25}),
        ("step=3 loss=2\n[eval] step 1/4 loss=9", {"loss": 2, "eval_loss": 9}),
        ("step=3 loss=2\nTest: [1/4] Loss 9.5 (9.5)", {"loss": 2, "test_Loss": 9.5}),
        ("step=3 loss=2\nbest loss 1.5", {"loss": 2, "best_loss": 1.5}),
        ("step=3 loss=2\nEpoch 1 done, loss=7.5", {"loss": 2}),
        ("step=3 loss=2\ntop1=0.25\ntop5=0.5\npid=7", {"loss": 2, "top1": 0.25, "top5": 0.5}),
        ("{'loss': 2.5}\n{'eval_loss': 3.5}", {"loss": 2.5, "eval_loss": 3.5}),
        ("step=3 loss=2" + bar(1, 4, "Validation", "loss=9"), {"loss": 2, "val_loss": 9}),
        (
            "| eval/ | |\n|    loss | 9 |\n| train/ | |\n|    loss | 2 |",
            {"eval/loss": 9, "train/loss": 2},
        ),
        ("dropout: 0.1\nConfig(lr=0.1, loss=2.5, step=5)", {}),
    ],
)
def test_metrics_keep_the_jobs_names_and_evaluations_get_their_own(text, expected):
    assert tracked(text).metrics == expected


def test_the_number_of_metrics_is_bounded():
    lines = (f"step={n} loss=1 " + " ".join(f"m{n}_{m}=1.5" for m in range(99)) for n in range(4))
    assert len(tracked("\n".join(lines)).metrics) == MAX_METRICS


@pytest.mark.parametrize(
    "line",
    [
        "sample: Step 2: cost - price = loss = 450 dollars",
        "the story goes on. Step 2: cost - price = loss = 450 dollars",
        "[rank0] completion 3: Step 2000: the loss = 450",
        "step 895: train loss 9.5, val loss 9.75",
        "Summary: Epoch: 0\tTraining Loss: 9.5",
        "Restored the best checkpoint, step=300 loss=1.5",
        "[rank1] heartbeat step=894",
        "eval batch 37/100 loss=9.5",
        "initial loss: 9.5",
        "step 895 cost 0.5 s",
        "step=895 router_loss=0.25",
        bar(3, 4),
    ],
)
def test_the_step_and_loss_come_only_from_the_lines_that_hold_the_step(line):
    assert stated(STEPS + line) == (895, 900, 2.895, None)


@pytest.mark.parametrize(
    ("phase", "expected"),
    [
        (written("step=<S>/50 loss=<L>", [1]), (1, 50, 2.1)),
        (written("step=<S> loss=<L>", range(1, 11)), (10, None, 2.1)),
        (written("tuning iter <S>: loss <L>", [1, 2]), (2, None, 2.2)),
        (written("RL step <S>/50 reward=0.5", [1, 2]), (2, 50, 2.1)),
        (bar(2, 50, "Fine-tuning", "loss=1.5"), (2, 50, 1.5)),
        (bar(2, 50) + "{'loss': 1.5}\n" + bar(3, 50), (3, 50, 1.5)),
    ],
)
def test_a_second_phase_is_followed_after_the_first_has_finished(phase, expected):
    first = written("step=<S>/10 loss=<L>", range(1, 11))
    assert (tracked(first).finished, tracked(first + phase).finished) == (True, False)
    assert stated(first + phase)[:3] == expected


@pytest.mark.parametrize("rows", [2, 500])
def test_a_nan_in_the_hugging_face_trainer_outlasts_its_final_evaluation(rows):
    analyzer = LogAnalyzer()
    for step in range(1, 61):
        line = "{'loss': '0', 'grad_norm': 'nan', 'epoch': '1'}\n"
        analyzer.feed(f"{bar(step, 60)}\r{line}", step / 100)
    analyzer.feed("{'train_runtime': '1', 'train_loss': '0.5'}\n", 1)
    analyzer.feed("".join(bar(n, rows) for n in range(rows + 1)) + "\n", 1)
    tracker = analyzer.tracker
    assert (tracker.step, tracker.finished, tracker.bad_losses) == (60, True, 60)


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_a_sum_in_prose_replaces_no_format(form):
    text = written(form, range(11, 18)) + "Step 20: cost - price = loss = 450 dollars"
    assert stated(text)[::2] == (17, 2.17)


def test_a_bar_beside_steps_and_losses_on_separate_lines_is_not_training():
    text = written("step=<S>\nloss=<L>", [1, 2]) + bar(3, 50) + "\nstep=3\n" + bar(4, 50)
    assert stated(text) == (3, None, 2.2, None)


def test_an_evaluation_by_keras_is_not_an_epoch():
    frame = "<S>/{} ━━━━━━━━ 1s 5ms/step - loss: <L>"
    epochs = (f"Epoch {e}/2\n" + written(frame.format(9), range(1, 10)) for e in (1, 2))
    tracker = tracked("".join(epochs) + written(frame.format(4), range(1, 5)))
    assert (tracker.step, tracker.finished) == (18, True)
    assert tracker.metrics == {"loss": 2.9, "val_loss": 2.4}


@pytest.mark.parametrize(
    ("line", "first", "expected"),
    [
        (lambda e, n: bar(n, 40, f"Epoch {e}", "loss=1"), 0, (320, None)),
        (lambda e, n: bar(n, 40, f"Epoch {e + 1}/10"), 0, (320, 400)),
        (lambda e, n: f"Epoch [{e + 1}/8] Step [{n}/40] Loss: 1.5\n", 1, (320, 320)),
        (lambda e, n: f"epoch {e} step {40 * e + n}/320 loss 1.5\n", 1, (320, 320)),
        (lambda e, n: bar(40 * e + n, 320, f"Epoch {e}", "loss=1"), 0, (320, 320)),
        (lambda e, n: bar(n, 40, f"Epoch {e}", "loss=1"), 39, (40, 40)),
    ],
)
def test_steps_count_on_through_epochs_if_the_log_holds_their_start(line, first, expected):
    assert stated("".join(line(e, n) for e in range(8) for n in range(first, 41)))[:2] == expected


def test_the_source_says_what_read_the_step():
    assert [progress(text)["source"] for text in ("ready", STEPS)] == [None, "log"]
    tracker = tracked(f"upd 7 nll 1.5 acc=0.5\n{STEPS}", r"upd (?P<step>\d+) nll (?P<loss>\S+)")
    assert (tracker.step, tracker.progress["source"]) == (7, "pattern")
    assert (tracker.metrics["loss"], tracker.metrics["acc"]) == (1.5, 0.5)


def test_a_secret_is_no_metrics_name():
    analyzer = LogAnalyzer(secrets=["hunter2hunter2"])
    analyzer.feed("step=1 loss=2.5 hunter2hunter2=1.5\nstep  loss  hunter2hunter2\n")
    assert "hunter2" not in repr(analyzer.tracker)


def test_the_bar_that_lightning_empties_between_epochs_changes_nothing():
    text = "".join(bar(n, 3, "Epoch 0", "loss=2.5") for n in (0, 1, 2, 3, 0))
    tracker = tracked(text)
    assert (tracker.step, tracker.laps, tracker.metrics) == (3, 0, {"loss": 2.5})


@pytest.mark.parametrize(
    "line", ["batch: {0}  d_loss: 0.{0}  g_loss: 8.5", "        Learning iteration {0}/90     "]
)
def test_a_step_with_no_single_loss_is_read(line):
    analyzer = LogAnalyzer()
    analyzer.feed("".join(line.format(step) + "\n" for step in (10, 20, 30)))
    assert (analyzer.tracker.step, analyzer.tracker.progress["loss"]) == (30, None)
