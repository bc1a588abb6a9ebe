import pytest

from tests.trainer import tiny
from tests.trainer.data.test_readers import MIXED
from trainer.data.dataset import read_data
from trainer.utils.errors import InputError


def test_bad_rows_are_skipped_only_on_request_and_with_a_notice(job, tmp_path, capsys):
    data = tiny.write_rows(tmp_path / "d.jsonl", [tiny.PAIRS[0], {"text": 1}, tiny.PAIRS[1]])
    assert job.run(data=data, steps=1) == 2
    assert "--bad-rows skip" in capsys.readouterr().err
    assert job.run(data=data, steps=1, bad_rows="skip") == 0
    err = capsys.readouterr().err
    assert f"data: dropped 1 bad row\n  {data}:2: text must be" in err
    assert "data: 2 rows" in err


def test_a_file_that_changes_between_readings_is_refused(tmp_path):
    data = read_data(tiny.write_rows(tmp_path / "d.jsonl", MIXED))
    tiny.write_rows(data.path, MIXED[::-1])
    with pytest.raises(InputError, match="changed while it was being read"):
        list(data)
