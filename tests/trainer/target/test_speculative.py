import pytest
import torch

from tests.trainer import tiny
from trainer.checkpoint.hf_format import load_drafter
from trainer.data.rows import parse_row
from trainer.target.loading import Target
from trainer.target.speculative import speculate


def prompts_for(target):
    return [target.prompt_ids(parse_row({"prompt": text}, "")) for text in tiny.PROMPTS]


def uncached(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def check_lossless(made):
    target, drafter = Target(str(made.target), torch.float32), load_drafter(made.drafter)
    gains = []
    for prompt in prompts_for(target):
        decoded = speculate(target.model, drafter, prompt, [], 30)
        assert decoded.tokens == uncached(target.model, prompt, 30)
        gains += decoded.gains
    assert set(gains) > {1, 4}


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_next", "qwen3_5"])
def test_decoding_is_lossless(trained, family):
    check_lossless(trained(family))


def test_a_stop_token_inside_an_accepted_block_ends_the_response(trained):
    made = trained("llama")
    target, drafter = Target(str(made.target), torch.float32), load_drafter(made.drafter)
    prompt = prompts_for(target)[0]
    whole = uncached(target.model, prompt, 20)
    for stop in set(whole):
        decoded = speculate(target.model, drafter, prompt, [stop], 20)
        assert decoded.tokens == whole[: whole.index(stop) + 1]
        assert sum(decoded.gains) == len(decoded.tokens) - 1
