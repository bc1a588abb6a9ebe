"""The bundled trainer, whose threads train while another thread is inside torch.compile."""

import os

from tests.trainer import tiny

WITH_A_LATE_COMPILE = """
import sys, torch
from tests.trainer.helpers import late_compile
torch.set_num_threads(1)
torch.compile(lambda x: x.cos(), backend="eager")(late_compile.X)
sys.exit(late_compile.run("late", sys.argv[1], sys.argv[2:]))
"""


def test_it_trains_to_the_same_bits_and_its_steps_are_counted(receiver, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.PAIRS)
    job = tiny.Job(tiny.make_target(tmp_path / "llama"), rows, tmp_path / "out")
    arguments = job.arguments(steps=10, target_devices="cpu,cpu", drafter_devices="cpu,cpu")
    for name, folders in {"off": [], "on": [receiver.env["PYTHONPATH"]]}.items():
        env = {"PYTHONPATH": os.pathsep.join([*folders, str(tiny.ROOT)])}
        receiver.run("-c", WITH_A_LATE_COMPILE, name, *arguments, env=env)
    assert job.weights(tmp_path / "on/late") == job.weights(tmp_path / "off/late")
    assert receiver.last_step("optimizer") == (10, None)
    assert receiver.facts("exception") == []
