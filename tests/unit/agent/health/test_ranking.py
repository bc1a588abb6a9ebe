"""A run's best value is exact, however long its log is, and however its curves were thinned."""

import json

import pytest

from dflashctl.agent.common.errors import UsageError
from dflashctl.agent.handlers.runs import _only
from dflashctl.agent.health.ranking import extremes_of, ranked
from dflashctl.agent.logs.progress.extremes import ExtremesReader
from dflashctl.agent.store.curves import HookCurves, RunCurves
from dflashctl.agent.store.workspace import Workspace
from tests.unit.agent.store.made_up import add_run


def log_of(*values, name="val_loss"):
    return "".join(f"step {n} loss 3.5 {name} {value}\n" for n, value in enumerate(values, 1))


def order(runs, metric, highest=False):
    return [(run.tag, value) for run, value in ranked(runs, metric, highest)]


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def test_one_line_of_a_long_log_counts_and_outlives_the_log(workspace):
    values = [2.5] * 12_000
    values[5003], values[7001] = 0.25, 9.5
    run = add_run(workspace, "a", log_of(*values))
    assert min(value for _, value in RunCurves(run).read()["metrics"]["val_loss"]) > 0.25
    assert extremes_of(run)["val_loss"] == [0.25, 9.5]
    run.log().unlink()
    assert order([run], "val_loss") == [("a", 0.25)]


def test_a_reader_goes_on_from_a_snapshot_and_through_a_restart(tmp_path):
    log = tmp_path / "log"
    log.write_text(log_of(3.0, 1.0) + "step 3 loss 3.5 val_loss 0.")
    first = ExtremesReader(lambda: log, None)
    first.catch_up()
    with log.open("a") as file:
        file.write("75\ndflashctl: restart 1 of 2\nloss: 4.5\n" + log_of(2.0, 4.0))
    second = ExtremesReader(lambda: log, None, json.loads(json.dumps(first.snapshot())))
    second.catch_up()
    assert (first.extremes["val_loss"], second.extremes["val_loss"]) == ([1, 3], [0.75, 4])


def test_settings_and_placeholders_are_no_values(workspace):
    bar = "Epoch 1:   0%|  | 0/9 [00:00<?, ?it/s, loss=0.0]\r"
    bar += "Epoch 1:  11%|  | 1/9 [00:01<00:08, 1.00it/s, loss=2.5]\n"
    runs = [add_run(workspace, "a", "loss: 0.5\n" + log_of(2.0)), add_run(workspace, "b", bar)]
    assert order(runs, "loss") == [("b", 2.5), ("a", 3.5)]


def test_the_hook_keeps_what_its_curve_averages_away():
    curves = HookCurves()
    for step in range(5000):
        curves.add("reward", step, 7.0 if step == 1234 else 1.0)
    assert max(value for _, value in curves.points()["reward"]) < 7
    assert curves.extremes == {"reward": [1, 7]}


def test_runs_with_no_finite_value_are_last_in_both_directions(workspace):
    logs = {
        "nan": log_of("nan", "inf"),
        "none": log_of(1.0, name="other"),
        "diverged": log_of(2.0, "nan"),
        "zero": log_of(0.0, -1.5, name="val/loss"),
        "good": log_of(3.0, 1.0, 1.5),
    }
    runs = [add_run(workspace, tag, log) for tag, log in logs.items()]
    last = [("nan", None), ("none", None)]
    assert order(runs, "val_loss") == [("zero", -1.5), ("good", 1), ("diverged", 2), *last]
    assert order(runs, "Val_Loss", True) == [("good", 3), ("diverged", 2), ("zero", 0), *last]
    assert order(runs[:1], "val_loss") == last[:1]


def test_loss_is_the_training_loss_by_any_name(workspace):
    run = add_run(workspace, "a", "step 1 train/loss 2.5\nstep 2 train/loss 2.75\n")
    assert order([run], "loss") == [("a", 2.5)]


def test_an_older_run_with_no_log_is_ranked_by_its_curves_and_damage_is_repaired(workspace):
    run = add_run(workspace, "a")
    printed = {"loss": [[1, 4]], "tokens_per_s": [], "metrics": {"acc": [[1, 0.5], [2, 0.25]]}}
    record = {"hook": {"f1": [[1, 0.75]]}, "loss_name": None, "hook_leads": False, "log": printed}
    run.curves_path.write_text(json.dumps({"format": 1, **record}))
    run.log().unlink()
    (run.folder / "extremes.json").write_text("{")
    assert extremes_of(run) == {"loss": [4, 4], "acc": [0.25, 0.5], "f1": [0.75, 0.75]}


def test_a_misspelt_metric_gets_the_nearest_names_first(workspace):
    silent, run = add_run(workspace, "a"), add_run(workspace, "b", log_of(1.0))
    assert order([silent], "anything") == [("a", None)]
    with pytest.raises(UsageError) as raised:
        ranked([silent, run], "eval_loss", False)
    assert raised.value.hint == "pick one of these: val_loss, loss"


def test_a_plot_of_many_runs_gets_one_metric_averaged_and_the_names_of_the_rest():
    points = [(step, float(step % 2)) for step in range(2001)]
    curves = {"loss": points[:], "tokens_per_s": [], "metrics": {"val/acc": points, "lr": [(1, 1)]}}
    kept = _only(curves, "val_acc", 201)
    assert (kept["loss"], kept["metrics"]["lr"]) == ([], [])
    averages = [(step, pytest.approx(0.5)) for step in range(10, 2001, 10)]
    assert kept["metrics"]["val/acc"] == [(0, 0), *averages]
