import json
import re
import shutil

import pytest

from tests.trainer import tiny
from tests.trainer.helpers import forked_ranks


def test_ranks_that_differ_are_refused_with_the_difference(job, tmp_path):
    other = tiny.make_target(tmp_path / "other", seed=1)
    edited = tiny.write_rows(tmp_path / "e.jsonl", [*tiny.PAIRS[1:], {"text": "new"}])
    for changes, difference in [
        ({"lr": 0.1}, r"lr: 0.003 on rank 0 and 1 other, 0.1 on rank 2\n"),
        ({"data": edited}, r"data: 9 rows \(content \w+\) on rank 0 and 1 other, 9 rows "),
        ({"target": other}, r"the target's weights: \w+ on rank 0 and 1 other, \w+ on rank 2\n"),
    ]:
        for rank, ending in enumerate(forked_ranks.run(job, [{}, {}, changes])):
            assert ending.code == 2
            assert f"[rank{rank}]: error: the ranks differ\n" in ending.log
            assert re.search(difference, ending.log)
    assert not (job.output / "checkpoints").exists()


def test_disks_whose_responses_differ_are_refused_until_they_are_copied(job, tmp_path):
    data = tiny.write_rows(tmp_path / "p.jsonl", [{"prompt": text} for text in tiny.PROMPTS])
    job.settings |= {"data": data, "max_new_tokens": 8, "steps": 1}
    assert job.run() == 0
    answers = tiny.read_jsonl(job.output / "responses.jsonl")
    answers[0]["messages"][-1]["content"] = "Another GPU's answer."
    (tmp_path / "b").mkdir()
    (tmp_path / "b/responses.jsonl").write_text("".join(json.dumps(a) + "\n" for a in answers))
    for ending in forked_ranks.run(job, forked_ranks.disks(job, "ab")):
        assert (ending.code, "the target answered differently" in ending.log) == (2, True)
    shutil.copy(tmp_path / "a/responses.jsonl", tmp_path / "b")
    shutil.rmtree(tmp_path / "b/tokens")
    forked_ranks.train(job, forked_ranks.disks(job, "ab"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batches_per_step": 1}, "batches_per_step is 1, too few for 2 ranks"),
        ({"backend": "nccl"}, "rank 0 cannot use NCCL"),
    ],
)
def test_settings_that_ranks_cannot_use_are_refused(job, changes, message):
    for ending in forked_ranks.run(job, [{}, {}], **changes):
        assert (ending.code, message in ending.log) == (2, True)
