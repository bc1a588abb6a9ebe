import json

import pytest

from tests.trainer import tiny


def test_bench_reports_a_step_and_writes_nothing(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shape = {"batch_tokens": 64, "anchors": 8, "batches_per_step": 2, "target_devices": "cpu"}
    assert tiny.command("bench", "--json", target=llama, **shape) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["tokens_per_s"] * report["step_s"] == pytest.approx(128)
    assert list(report["peak_memory_mib"]) == ["cpu"]
    assert not list(tmp_path.iterdir())
    assert tiny.command("bench", target=llama, **shape) == 0
    assert "MiB on cpu" in capsys.readouterr().out
