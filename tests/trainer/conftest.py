import pytest
import torch

from tests.trainer import tiny


@pytest.fixture(scope="session", autouse=True)
def one_core():
    """Tiny tensors gain nothing from a second core, and lose much when it is busy."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.make_target(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def job(llama, tmp_path):
    return tiny.Job(llama, tiny.write_rows(tmp_path / "rows.jsonl", tiny.PAIRS), tmp_path / "out")
