"""Find the best of several runs, with `runs` and `plot`."""

import json
import sys

from tests.rig.kinds import in_container
from tests.rig.waiting import wait_for

# The lowest `dip` is one line among thousands. `eval/score` is known only to the hook.
TRAIN = """
import os, sys, time
low = float(sys.argv[-1].rpartition("=")[2])
for step in range(1, 2501):
    print(f"step {step} loss {3 if low == low else low:.2f} dip {low if step == 1234 else 9.5}")
if os.environ.get("LIVE"):
    from torch.utils.tensorboard import SummaryWriter
    writer = SummaryWriter("board")
    for step, score in enumerate([1.0, 6.0, 2.0]):
        writer.add_scalar("eval/score", score, step)
    time.sleep(600)
"""


def ranking(lab, *flags):
    rows = lab.run("runs", "--json", *flags, code=None).json.get("runs", [])
    return [(run["tag"], run["best"]) for run in rows]


@in_container
def test_runs_ranks_all_matches_by_their_best_values_and_plot_takes_a_sweep(lab):
    lab.write("train.py", TRAIN)
    lab.configure(command="python train.py", python=sys.executable)
    lab.run("sweep", "--deploy", "--tag", "s", "--param", "x=0.75,nan,0.25", "--", "--lr", "{x}")
    assert lab.run("wait", code=1).out.endswith("2 succeeded, 1 failed\n")
    for record in lab.file(".dflashctl/records").iterdir():
        assert json.loads((record / "extremes.json").read_text())["complete"]
    lab.launch("lr=0.5", tag="live", flags=["--env", "LIVE=1"])
    lab.launch("--lr=0", tag="queued", flags=["--after"])

    wait_for(
        lambda: ranking(lab, "--sort", "eval_score", "--desc", "-n", "1") == [("live", 6)], 120
    )
    assert ranking(lab, "--sort", "dip") == [
        *[("s-0.25", 0.25), ("live", 0.5), ("s-0.75", 0.75)],
        *[("s-nan", 9.5), ("queued", None)],
    ]
    table = lab.run("runs", "-t", "s-0*", "-t", "live", "--sort", "dip", "--metric", "dip")
    heading, _, *rows = (line.split() for line in table.out.splitlines())
    assert heading[:4] + heading[-4:-1] == ["run", "tag", "lr", "$LIVE", "min", "dip", "dip"]
    assert [(*row[1:3], *row[-3:-1]) for row in rows] == [
        (tag, lr, lr, "9.5")
        for tag, lr in (("s-0.25", "0.25"), ("live", "0.5"), ("s-0.75", "0.75"))
    ]
    assert "these: dip, " in lab.run("runs", "--metric", "dips", "-n", "1", code=2).err
    assert "needs a metric" in lab.run("runs", "--desc", code=2).err

    plot = lab.run("plot", "s", "q*", "--metric", "Dip")
    legend = "Dip   * s-0.75 (9.5)   o s-nan (NaN)   + s-0.25 (9.5)   x diverged: s-nan"
    assert plot.out.splitlines()[0] == legend
    assert "queued shows no Dip" in plot.err
