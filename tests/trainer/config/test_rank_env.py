import pytest


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "0"}, "RANK and WORLD_SIZE are set, but MASTER_ADDR is not"),
        ({"RANK": "2", "MASTER_ADDR": "127.0.0.1"}, "RANK=2 does not fit WORLD_SIZE=2"),
    ],
)
def test_half_of_torchruns_variables_are_explained(job, monkeypatch, capsys, variables, message):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for name, value in (variables | {"WORLD_SIZE": "2", "MASTER_PORT": "1"}).items():
        monkeypatch.setenv(name, value)
    assert job.run() == 2
    assert message in capsys.readouterr().err
