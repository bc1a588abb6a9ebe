"""The table of runs, and the arguments that it shows."""

import pytest
from rich.console import Console

from dflashctl.agent.logs.progress.tracker import no_progress
from dflashctl.views.arguments import differing, named_arguments
from dflashctl.views.runs import RunTable


def run(args="", params=None, **keys):
    row = {"run": "1-a", "tag": "t", "state": "succeeded", "release": "0" * 12, "started": 1e9}
    row |= {"seconds": 5, "progress": no_progress(), "metrics": {}, "findings": [], "restarts": 0}
    row |= {"command": "train", "job": None, "variables": {}, "owner": "ann@a", "best": None}
    return {**row, "args": args.split(), "trial": params and {"params": params}, **keys}


def drawn(table, width=200):
    console = Console(width=width, color_system=None)
    with console.capture() as captured:
        console.print(table)
    return [line.split() for line in captured.get().splitlines() if "──" not in line]


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ("--lr 1e-4 --wd=0 -b 8", {"lr": "1e-4", "wd": "0", "b": "8"}),
        ("lr=1e-4 +model.depth=2 ++x=a=b", {"lr": "1e-4", "model.depth": "2", "x": "a=b"}),
        (
            "--compile --shift -1 --fast lr=3",
            {"compile": "yes", "shift": "-1", "fast": "yes", "lr": "3"},
        ),
        ("--layers 1 2 --tag a --tag b", {"layers": "1 2", "tag": "a b"}),
        (
            "a.yaml --name= b --dry -- c",
            {"arg1": "a.yaml", "name": "''", "arg2": "b", "dry": "yes", "arg3": "c"},
        ),
    ],
)
def test_named_arguments(args, named):
    assert named_arguments(args.split()) == named


def test_only_what_differs_is_shown_however_it_was_written():
    runs = [
        run("--lr 1 --bs 8 --compile", variables={"SEED": "1", "SAME": "x"}),
        run("bs=8 --lr=2", variables={"SAME": "x"}, job="eval", command="evaluate"),
    ]
    columns = {"lr": ["1", "2"], "compile": ["yes", ""], "$SEED": ["1", ""], "job": ["", "eval"]}
    assert differing(runs) == columns
    assert differing([run(), run(command="other")]) == {"command": ["train", "other"]}
    assert differing([run("--lr 1")]) == {"lr": ["1"]}


def test_a_sweeps_parameter_is_shown_once():
    trials = [
        run(f"--rate {lr} --out o/{lr}_9 --epochs {epochs}", {"lr": lr, "wd": "9"})
        for lr, epochs in (("0.1", 2), ("0.3", 4))
    ]
    assert differing(trials) == {"lr": ["0.1", "0.3"], "wd": ["9", "9"], "epochs": ["2", "4"]}
    beside_a_baseline = differing([*trials, run("--rate 0.5")])
    assert beside_a_baseline["rate"] == ["0.1", "0.3", "0.5"]
    assert "lr" not in beside_a_baseline
    two_sweeps = differing([run("--lr=1", {"lr": "1"}), run("opt.lr=2", {"lr": "2", "n": "2"})])
    assert two_sweeps == {"lr": ["1", ""], "opt.lr": ["", "2"]}


def test_the_best_and_the_last_values_and_a_narrow_terminal():
    runs = [
        run("--lr 1", best=0.0, metrics={"val loss": 2.5, "acc": 0.5}),
        run("--lr [red]\x1b[2J", metrics={"val loss": None}, owner="bob@b", state="failed"),
    ]
    table = RunTable(runs, ["acc"], "val_loss")
    assert drawn(table, 60) == [
        ["run", "tag", "owner", "lr", "min", "val_loss", "acc", "verdict"],
        ["1", "t", "ann@a", "1", "0", "0.5", "succeeded"],
        ["1", "t", "bob@b", "[red]", "NaN", "failed"],
    ]
    assert {"release", "started", "took"} < {*drawn(table)[0]}
    assert "owner" not in drawn(RunTable([run(), run(owner=None)]))[0]


def test_many_arguments_fold_into_one_column_and_none_is_lost():
    words = [[f"option{n}={n * side}" for n in range(1, 13)] for side in (1, 2)]
    heading, *rows = drawn(RunTable([run(" ".join(some)) for some in words]), 80)
    assert heading == ["run", "tag", "arguments", "loss", "verdict"]
    assert [word for row in rows for word in row if "=" in word] == [*words[0], *words[1]]
