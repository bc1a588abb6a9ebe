import pytest
from tqdm import tqdm

from dflashctl.agent.logs.analyzer import LogAnalyzer
from dflashctl.config.values import parse_progress_pattern


def bar(done, total, label="", postfix=None, **options):
    return "\r" + tqdm.format_meter(done, total, done / 2, prefix=label, postfix=postfix, **options)


def progress(text, pattern=None):
    analyzer = LogAnalyzer(pattern)
    analyzer.feed(text + "\n")
    return analyzer.tracker.progress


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
