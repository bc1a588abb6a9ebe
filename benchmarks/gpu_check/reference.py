"""The CUDA code outside the tuned path: flex attention, and decoding."""

from collections.abc import Iterator

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu_check.check import CheckFailed, Setup
from benchmarks.gpu_check.training import gap, new_drafter, target_config
from trainer import attention
from trainer.attention import Layout
from trainer.data.packing import Shape
from trainer.devices import choose_devices, choose_dtype
from trainer.target.generation import generate
from trainer.target.kv_cache import CACHES_RECURRENT_STATE, REWINDS_RECURRENT_STATE
from trainer.target.random_model import random_model
from trainer.target.speculative import speculate
from trainer.utils.seeds import generator


def flex_gap(device: torch.device, dtype: torch.dtype, shape: Shape, head_dim: int) -> float:
    """Two documents and a padding block, against fp32 SDPA under the dense mask."""
    draws, half = generator(0, "flex"), shape.tokens // 2
    drawn = torch.randint(shape.tokens, (shape.anchors - 1,), generator=draws).sort().values
    anchors = torch.cat([drawn, drawn.new_zeros(1)]).to(device)
    layout = Layout(torch.where(anchors >= half, half, 0), anchors, shape.tokens, shape.block_size)
    queries, keys = layout.shape
    *inputs, upstream = (
        torch.randn(1, *size, head_dim, generator=draws).to(device, dtype)
        for size in ((4, queries), (2, keys), (2, keys), (4, queries))
    )
    exact = [x.float().clone().requires_grad_() for x in inputs]
    inputs = [x.requires_grad_() for x in inputs]
    ours = attention.flex(layout)(*inputs)
    query, key, value = exact
    dense = scaled_dot_product_attention(query, key, value, layout.dense_mask(), enable_gqa=True)
    results = ours.detach(), *torch.autograd.grad(ours, inputs, upstream)
    references = dense.detach(), *torch.autograd.grad(dense, exact, upstream.float())
    names = "the output", "the queries' gradient", "the keys' gradient", "the values' gradient"
    limit = 3e-2 if dtype == torch.bfloat16 else 5e-3
    return max(
        gap(a, b, limit, name) for a, b, name in zip(results, references, names, strict=True)
    )


def flex_equals_sdpa(setup: Setup) -> Iterator[str]:
    (device,) = choose_devices(setup.devices[:1])
    wide = flex_gap(device, torch.float32, Shape(410, 35, 8), head_dim=64)
    yield f"outputs and gradients within {wide:.1e} in fp32"
    # Fewer than 128 queries, and Qwen3.5's heads, which strain shared memory.
    dtype = choose_dtype(setup.small.settings.dtype, [device])
    few = flex_gap(device, dtype, Shape(200, 5, 16), head_dim=256)
    yield f"within {few:.1e} in {dtype}, on 80 queries and heads of 256"


def decoding_is_lossless(setup: Setup) -> Iterator[str]:
    (device,) = choose_devices(setup.devices[:1])
    drafter = new_drafter(setup.small).to(device)
    prompts = [list(range(1, length)) for length in (4, 11, 30)]
    library = f"transformers {transformers.__version__}"
    for family, is_hybrid in (("qwen3", False), ("qwen3_5_text", True)):
        if is_hybrid and not CACHES_RECURRENT_STATE:
            yield f"no hybrid was checked, since {library} cannot cache its state"
            continue
        model = random_model(target_config(setup.small, family), torch.float32, device)
        batched = generate(model, prompts, [], 12)
        if batched != [generate(model, [prompt], [], 12)[0] for prompt in prompts]:
            raise CheckFailed(f"on {family}, padding changes what greedy decoding writes")
        if is_hybrid and not REWINDS_RECURRENT_STATE:
            yield f"on {family} only padding was checked, since {library} cannot rewind its state"
            continue
        if batched != [speculate(model, drafter, prompt, [], 12).tokens for prompt in prompts]:
            raise CheckFailed(f"on {family}, greedy decoding and speculation differ")
        yield f"on {family}, padded batches and speculation agree with plain decoding"
