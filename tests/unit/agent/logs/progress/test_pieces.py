"""A log gives the same progress whole, line by line, and through snapshots."""

import json
from dataclasses import asdict

from hypothesis import example, given, settings
from hypothesis import strategies as st

from dflashctl.agent.logs.analyzer import LogAnalyzer
from dflashctl.agent.logs.progress.tracker import ProgressTracker
from tests.unit.agent.logs.progress.formats import FORMATS, bar, tracked, written

HF = " 10%|#  | <S>/900 [00:05<00:45, 2.0it/s]\n{'loss': <L>, 'epoch': 0.5}"
BETWEEN = {
    "evaluation": "".join(bar(n, 20) for n in range(21)) + "\n{'eval_loss': 3.5}\n",
    "long evaluation": "".join(bar(n, 1000) for n in range(0, 1001, 50)) + "\n",
    "lines": written("[val] step <S>/20 loss=<L>", range(1, 21)),
    "sample": "Step 2: cost - price = loss = 450 dollars\n",
    "report": "step 50: train loss 9.5, val loss 9.75\n",
    "notes": "top1=0.25\ntop5=0.5\n\nsaved\n" * 4,
}


def log(form, parts):
    text, step = written(form, range(1, 4)), 4
    for part in parts:
        count = {"steps": 15, "nan": 3}.get(part, 0)
        loss = "nan" if part == "nan" else None
        text += BETWEEN.get(part) or written(form, range(step, step + count), loss)
        step += count
    return text


def outcome(tracker):
    stated = map(tracker.progress.get, ("step", "total_steps", "loss"))
    return *stated, tracker.metrics, tracker.bad_losses


def restored(tracker):
    return ProgressTracker(**json.loads(json.dumps(asdict(tracker), allow_nan=False)))


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    form=st.sampled_from([HF, *FORMATS.values()]),
    parts=st.lists(st.sampled_from(["steps", "steps", "nan", *BETWEEN]), max_size=5),
    cuts=st.lists(st.floats(0, 1), max_size=4),
)
@example(form=HF, parts=["steps", "long evaluation", "steps"], cuts=[0.55])
def test_cuts_and_snapshots_change_nothing(form, parts, cuts):
    text = log(form, parts)
    by_line = LogAnalyzer()
    for line in text.splitlines(keepends=True):
        by_line.feed(line)
    analyzer, start = LogAnalyzer(), 0
    for cut in [*sorted(int(cut * len(text)) for cut in cuts), len(text)]:
        analyzer.tracker = restored(analyzer.tracker)
        end = max(text.rfind("\n", 0, cut), text.rfind("\r", 0, cut)) + 1
        analyzer.feed(text[start:end])
        if "nan" not in parts:  # a bar's NaN counts by the clock, once there is a clock
            analyzer.peek(text[end:cut], 1)
        start = end
    assert outcome(tracked(text)) == outcome(by_line.tracker) == outcome(analyzer.tracker)


def test_an_unfinished_line_shows_its_step_only_if_nothing_of_it_can_be_missing():
    analyzer = LogAnalyzer()
    analyzer.feed("step=11 loss=2.5\r")
    steps = []
    for unfinished in ("step=1", "step=12 lo", "step=12 loss=2.25"):
        analyzer.peek(unfinished, 1)
        steps.append(analyzer.tracker.step)
    assert steps == [11, 11, 12]


def test_a_snapshot_with_only_the_old_fields_goes_on():
    analyzer = LogAnalyzer()
    analyzer.tracker = ProgressTracker(step=9, counts_in_lines=True)
    analyzer.feed(bar(1, 4) + "\n")
    assert analyzer.tracker.step == 9
    analyzer.feed("step=10 loss=2.5\n")
    assert analyzer.tracker.step == 10
