import pytest

from tests.trainer import tiny
from trainer.data.tokenization import Tokenizer


@pytest.fixture
def tokenized(monkeypatch):
    """One item for each time that rows are tokenized."""
    calls, tokenize = [], Tokenizer.documents
    monkeypatch.setattr(Tokenizer, "documents", lambda *args: calls.append(1) or tokenize(*args))
    return calls


def test_rows_are_tokenized_once_and_counted_at_each_start(job, tokenized, capsys):
    for steps in (1, 2):
        assert job.run(steps=steps, batch_tokens=50) == 0
        assert "data: cut 4 rows to 50 tokens, first " in capsys.readouterr().err
    assert len(tokenized) == 1


def test_runs_share_a_cache_only_where_the_tokens_are_the_same(job, tmp_path, tokenized):
    job.settings |= {"steps": 1, "token_cache": tmp_path / "shared"}
    other = tiny.make_target(tmp_path / "other")
    (other / "chat_template.jinja").write_text("Well. " + tiny.CHATML)
    for number, (changes, total) in enumerate(
        [
            ({}, 1),
            ({"seed": 1, "block_size": 8}, 1),
            ({"batch_tokens": 50}, 2),
            ({"max_rows": 5}, 3),
            ({"target": other}, 4),
            ({"thinking": "off"}, 5),
        ]
    ):
        assert job.run(output=tmp_path / str(number), **changes) == 0
        assert len(tokenized) == total


@pytest.mark.parametrize("name", ["ids", "ends", "index.json"])
def test_a_damaged_cache_is_made_again(job, capsys, name):
    assert job.run(steps=1) == 0
    (path,) = job.output.glob(f"tokens/*/{name}")
    whole = path.read_bytes()
    path.write_bytes(whole[::-1])
    assert job.run(steps=2) == 0
    assert f"tokenizing again, since {path.parent} is damaged" in capsys.readouterr().err
    assert path.read_bytes() == whole


def test_data_that_gives_no_anchor_is_refused(job, tmp_path, capsys):
    assert job.run(data=tiny.write_rows(tmp_path / "d.jsonl", [{"text": "a"}])) == 2
    assert "nothing to train on" in capsys.readouterr().err
