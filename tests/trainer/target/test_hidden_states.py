import torch

from tests.trainer import tiny
from trainer.target.hidden_states import Taps
from trainer.target.loading import Target


def test_layers_past_the_last_tap_and_the_head_never_run(llama):
    model, ran = Target(str(llama), torch.float32).model, []
    for name, part in [*enumerate(model.model.layers), ("head", model.lm_head)]:
        part.register_forward_hook(lambda *_, name=name: ran.append(name))
    assert Taps(model, [1, 3], tiny.CPU)(tiny.batch_of(tiny.documents())).shape == (40, 64)
    assert ran == [0, 1, 2, 3]
