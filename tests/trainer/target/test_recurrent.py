import collections
import threading
import time

import transformers

from tests.trainer import tiny


def test_threads_take_turns_in_recurrent_layers(job, tmp_path, monkeypatch):
    """In answering and in training, since Triton's autotuner breaks if two threads are in it."""
    layer = transformers.models.qwen3_next.modeling_qwen3_next.Qwen3NextGatedDeltaNet
    forward, inside, crowds = layer.forward, set(), collections.defaultdict(set)

    def watched(*args, **kwargs):
        inside.add(name := threading.current_thread().name)
        time.sleep(0.002)
        crowds[name].add(len(inside))
        inside.remove(name)
        return forward(*args, **kwargs)

    monkeypatch.setattr(layer, "forward", watched)
    monkeypatch.setattr("trainer.target.recurrent._has_triton_kernels", lambda: True)
    data = tiny.write_rows(tmp_path / "p.jsonl", [{"prompt": text} for text in tiny.PROMPTS])
    hybrid = {"target": tiny.make_target(tmp_path / "t", "qwen3_next"), "target_devices": "cpu,cpu"}
    assert job.run(**hybrid, data=data, steps=2, max_new_tokens=6, prepare_batch_size=1) == 0
    assert crowds == {"MainThread": {1}, "target-0": {1}, "target-1": {1}}
