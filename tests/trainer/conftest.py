import importlib.util
import time
from types import SimpleNamespace

import pytest
import torch

from tests.trainer import tiny
from tests.trainer.helpers import traced_flex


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


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """family -> a target, and a drafter that has half learnt its continuations of some prompts.

    Half, so that decoding meets rejected drafts, accepted ones, and all between.
    """
    made = {}

    def make(family):
        if family not in made:
            folder = tmp_path_factory.mktemp(f"trained-{family}")
            # Untied, or a random target repeats one token.
            target = tiny.make_target(folder / "target", family, tie_word_embeddings=False)
            tiny.answer_in_ascii(target)
            data = tiny.write_rows(folder / "prompts.jsonl", [{"prompt": p} for p in tiny.PROMPTS])
            job = tiny.Job(target, data, folder / "run")
            settings = {"steps": 45, "anchors": 48, "batches_per_step": 1, "lr": 1e-2}
            assert job.run(**settings, max_new_tokens=24, held_out_data=data) == 0
            made[family] = SimpleNamespace(
                target=target, data=data, job=job, drafter=job.output / "drafter"
            )
        return made[family]

    return make


@pytest.fixture
def dflash(need, monkeypatch):
    need(not importlib.util.find_spec("dflash") and "it needs dflash, which scripts/test installs")
    module = importlib.import_module("dflash.model")
    monkeypatch.setattr(module, "_cuda_time", time.perf_counter)
    return module


@pytest.fixture
def compiles(monkeypatch):
    """Asking for this switches the CPU to traced flex."""
    torch.compiler.reset()
    return traced_flex.use_flex(monkeypatch.setattr)
