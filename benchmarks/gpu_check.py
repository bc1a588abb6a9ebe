"""Checks the trainer's CUDA path on the first visible GPU, with random weights and no network."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch._dynamo.callback import callback_handler
from torch.nn.functional import scaled_dot_product_attention

from trainer import attention, fx_patch
from trainer.attention import Layout
from trainer.commands.bench import random_documents, time_steps
from trainer.config.rank_env import RankEnv
from trainer.config.settings import Settings
from trainer.data.packing import Shape, pack, some_batches
from trainer.data.tokenization import Document
from trainer.devices import choose_devices
from trainer.distributed.collectives import Ranks, joined
from trainer.distributed.sharded_optimizer import ShardedOptimizer
from trainer.loss import Weighting
from trainer.model import Drafter, DrafterConfig
from trainer.optimizer import Optimizer
from trainer.target.generation import generate
from trainer.target.kv_cache import CACHES_RECURRENT_STATE, REWINDS_RECURRENT_STATE
from trainer.target.speculative import speculate
from trainer.training.pipeline import Pipeline
from trainer.training.plan import Plan
from trainer.utils.seeds import generator

# Width, layers, heads, key-value heads, head size and vocabulary.
_SMALL = 128, 4, 4, 2, 64, 512
_QWEN3_0_6B = 1024, 28, 16, 8, 128, 151936
_SMALL_BATCH, _PAPER_BATCH = Shape(384, 32, 8), Shape(3072, 512, 16)
_STEPS = 8
_CPU = torch.device("cpu")
_AS_A_RANK = "--as-a-rank"


class CheckFailed(Exception):
    pass


def _gap(ours: Tensor, reference: Tensor, limit: float, what: str) -> float:
    gap = float((ours.float() - reference).norm() / reference.norm())
    if not gap <= limit:
        raise CheckFailed(f"{what}: off by {gap:.1e} of its norm, over the limit of {limit:.0e}")
    return gap


def _flex_gap(device: torch.device, dtype: torch.dtype, shape: Shape, head_dim: int) -> float:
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
        _gap(a, b, limit, name) for a, b, name in zip(results, references, names, strict=True)
    )


def flex_equals_sdpa(device: torch.device) -> str:
    # The second has fewer than 128 queries, and Qwen3.5's heads, which strain shared memory.
    wide = _flex_gap(device, torch.float32, Shape(410, 35, 8), head_dim=64)
    few = _flex_gap(device, torch.bfloat16, Shape(200, 5, 16), head_dim=256)
    return f"outputs and gradients within {wide:.1e} in fp32, and {few:.1e} in bf16 on 80 queries"


def _random_pair(
    size: Sequence[int], drafter_layers: int, plan: Plan, family: str = "qwen3"
) -> tuple[Any, Drafter]:
    width, depth, heads, kv_heads, head_dim, words = size
    shared: dict[str, Any] = {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": words,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 4096,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=depth, **shared)
    model: Any = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    own = DrafterConfig(
        num_hidden_layers=drafter_layers,
        rope_theta=1e6,
        num_target_layers=depth,
        target_layer_ids=tuple(range(1, depth - 1, max(1, depth // 5 + 1))),
        block_size=plan.shape.block_size,
        mask_token_id=0,
        **shared,
    )
    drafter = Drafter(own, generator(0, "weights")).to(plan.drafter_devices[0])
    return model.to(plan.dtype).eval().requires_grad_(False), drafter


@contextmanager
def _training(
    targets: list[torch.device],
    drafters: list[torch.device],
    ranks: Ranks | None = None,
    *,
    sharded: bool = False,
) -> Iterator[Callable[[], float]]:
    """A small run, warmed up. Yields a function that takes a step and returns its loss."""
    rank_env = ranks.rank_env if ranks else RankEnv()
    plan = Plan(targets, drafters, torch.float32, _SMALL_BATCH, 6, Weighting(), rank_env)
    model, drafter = _random_pair(_SMALL, 2, plan)
    optimizer = (
        ShardedOptimizer(drafter, ranks, None, None) if ranks and sharded else Optimizer(drafter)
    )
    pipeline, documents = Pipeline(model, drafter, plan), random_documents(drafter, plan)
    lengths = torch.tensor([len(document.ids) for document in documents])
    own = partial(rank_env.takes, per_step=plan.batches_per_step)
    stream = some_batches(documents, lengths, plan.shape, 0, 0, own)
    pipeline.warm_up(first := pack(documents[:1], plan.shape, generator(0, "anchors"), 1))
    if ranks:
        pipeline.connect(ranks, sharded=sharded)

    def step() -> float:
        sums = pipeline.step()
        optimizer.clip()
        optimizer.step(rate=1e-3)
        pipeline.score([first])
        return sums.loss / sums.weight

    with pipeline.running(stream, steps=10**6):
        yield step


def _losses(targets: list[torch.device], drafters: list[torch.device]) -> Tensor:
    with _training(targets, drafters) as step:
        return torch.tensor([step() for _ in range(_STEPS)])


@contextmanager
def _compiles() -> Iterator[list[str]]:
    """The threads in which a forward or a backward began to compile."""
    threads: list[str] = []

    def note(_arguments: Any) -> None:
        threads.append(threading.current_thread().name)

    callback_handler.register_start_callback(note)
    try:
        yield threads
    finally:
        callback_handler.remove_start_callback(note)


def nothing_recompiles(device: torch.device) -> str:
    with _training([device] * 2, [device] * 3) as step, _compiles() as threads:
        for _ in range(3 * _STEPS):
            step()
    if threads:
        raise CheckFailed(f"{len(threads)} compile(s) after the warm-up, in {', '.join(threads)}")
    return f"no compile in {3 * _STEPS} steps of 2 target and 3 drafter threads"


def a_late_compile_harms_nothing(device: torch.device) -> str:
    quiet, losses = _losses([device], [device]), list[float]()
    with (
        _training([device] * 2, [device] * 3) as step,
        _compiles() as threads,
        ThreadPoolExecutor(1, "late") as pool,
    ):
        late = pool.submit(_flex_gap, device, torch.float32, Shape(300, 20, 8), 32)
        while len(losses) < _STEPS or not late.done():
            losses.append(step())
        late.result()
    if not threads:
        raise CheckFailed("the new shape compiled nothing, so nothing was tested")
    gap = _gap(torch.tensor(losses[:_STEPS]), quiet, 1e-3, "the loss")
    if not torch.tensor(losses).isfinite().all():
        raise CheckFailed("a loss during the compile was not finite")
    return f"{len(losses)} steps ran beside it, the first {_STEPS} within {gap:.1e} of one thread's"


def hidden_states_cross_devices(device: torch.device) -> str:
    routes = [([_CPU], [device]), ([device], [_CPU])]
    if torch.cuda.device_count() > 1:
        second = torch.device("cuda:1")
        routes.append(([second, device], [device, second]))
    together = _losses([device], [device])
    gap = max(_gap(_losses(*route), together, 1e-3, f"the loss on {route}") for route in routes)
    between = "to the CPU, from it" + (" and between two GPUs" if len(routes) > 2 else "")
    return f"{between}: losses within {gap:.1e} of one device's"


def bfloat16_follows_the_cpu(device: torch.device) -> str:
    """One batch of uneven documents with padding, as real runs have."""
    results = []
    for where, dtype in ((device, torch.bfloat16), (_CPU, torch.float32)):
        plan = Plan([where], [where], dtype, _SMALL_BATCH, 1, Weighting())
        model, drafter = _random_pair(_SMALL, 2, plan)
        uneven = [
            Document(d.ids[: len(d.ids) // n], d.supervised[: len(d.ids) // n])
            for n, d in zip((2, 4, 7), random_documents(drafter, plan), strict=False)
        ]
        batch, pipeline = (
            pack(uneven, plan.shape, generator(0, "anchors"), 3),
            Pipeline(model, drafter, plan),
        )
        pipeline.warm_up(batch)
        with pipeline.running(iter([batch]), steps=1):
            loss = torch.tensor(pipeline.step().loss)
        gradients = [w.grad.flatten().cpu() for w in drafter.parameters() if w.grad is not None]
        results.append((loss, torch.cat(gradients)))
    (loss, gradient), (exact_loss, exact_gradient) = results
    gaps = (
        _gap(loss, exact_loss, 1e-2, "the loss"),
        _gap(gradient, exact_gradient, 0.1, "the gradient"),
    )
    return "the loss within {:.1e} of fp32 on the CPU, the gradient within {:.1e}".format(*gaps)


def decoding_is_lossless(device: torch.device) -> str:
    plan = Plan([device], [device], torch.float32, _SMALL_BATCH, 1, Weighting())
    prompts = [list(range(1, length)) for length in (4, 11, 30)]

    def compare(family: str, *, speculative: bool) -> None:
        model, drafter = _random_pair(_SMALL, 2, plan, family)
        batched = generate(model.to(device), prompts, [], 12)
        if batched != [generate(model, [prompt], [], 12)[0] for prompt in prompts]:
            raise CheckFailed(f"on {family}, padding changes what greedy decoding writes")
        if speculative and batched != [
            speculate(model, drafter, prompt, [], 12).tokens for prompt in prompts
        ]:
            raise CheckFailed(f"on {family}, greedy decoding and speculation differ")

    compare("qwen3", speculative=True)
    agreed = "padded batches and speculation agree on a plain target"
    library = f"transformers {transformers.__version__}"
    if not CACHES_RECURRENT_STATE:
        return f"{agreed}; no hybrid was checked, since {library} cannot cache its state"
    compare("qwen3_5_text", speculative=REWINDS_RECURRENT_STATE)
    if not REWINDS_RECURRENT_STATE:
        return f"{agreed}; on a hybrid only padding was checked, since {library} cannot rewind it"
    return f"{agreed} and on a hybrid"


def two_ranks_follow_one_process(device: torch.device) -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1))
    done = subprocess.run(
        [*command, "-m", "benchmarks.gpu_check", _AS_A_RANK, device.type],
        cwd=Path(__file__).parents[1],
        env=os.environ | loopback,
        stdout=subprocess.PIPE,
        text=True,
    )
    if done.returncode:
        raise CheckFailed("the ranks failed, with the output above")
    # NCCL_DEBUG prints here too.
    backend, *runs = json.loads(next(x for x in done.stdout.splitlines() if x.startswith('["')))
    if device.type == "cuda" and backend != "nccl":
        raise CheckFailed("this torch has no NCCL")
    alone = _losses([device], [device])
    gap = max(_gap(torch.tensor(losses), alone, 1e-3, "the loss") for losses in runs)
    return f"on {backend}, with the optimizer whole and sharded: losses within {gap:.1e}"


def _run_as_rank(kind: str) -> None:
    rank_env, runs = RankEnv.of_environment(), []
    devices = choose_devices([f"cuda:{rank_env.rank}" if kind == "cuda" else "cpu"])
    fx_patch.install()
    with joined(rank_env, Settings(start_timeout=300)) as ranks:
        backend = ranks.choose_backend(devices[0], None)
        for sharded in (False, True):
            with _training(devices, devices * 2, ranks, sharded=sharded) as step:
                runs.append([step() for _ in range(_STEPS)])
    if rank_env.rank == 0:
        print(json.dumps([backend, *runs]))


def time_and_memory(device: torch.device) -> str:
    plan = Plan([device], [device], torch.bfloat16, _PAPER_BATCH, 1, Weighting())
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    model, drafter = _random_pair(_QWEN3_0_6B, 5, plan)
    result = time_steps(model, drafter, plan)
    if not all(weight.isfinite().all() for weight in drafter.parameters()):
        raise CheckFailed("the steps left weights that are not finite")
    return (
        f"a target of Qwen3-0.6B's shape and the paper's batch: {result.step_s:.3f} s a step, "
        f"{result.peak_memory_mib[str(device)]} MiB at the peak"
    )


CHECKS = (
    flex_equals_sdpa,
    nothing_recompiles,
    a_late_compile_harms_nothing,
    hidden_states_cross_devices,
    bfloat16_follows_the_cpu,
    decoding_is_lossless,
    time_and_memory,
)


def run_checks(device: torch.device) -> int:
    fx_patch.install()
    failures = 0
    two_gpus = device.type == "cuda" and torch.cuda.device_count() > 1
    for check in (*CHECKS, two_ranks_follow_one_process) if two_gpus else CHECKS:
        began = time.perf_counter()
        try:
            verdict = f"ok    {check.__name__}: {check(device)}"
        except Exception as error:  # noqa: BLE001 - the other checks are still of use
            traceback.print_exc()
            failures, verdict = failures + 1, f"FAIL  {check.__name__}: {error}"
        print(f"{verdict} ({time.perf_counter() - began:.0f} s)", flush=True)
    return 1 if failures else 0


def main() -> int:
    if sys.argv[1:2] == [_AS_A_RANK]:
        _run_as_rank(sys.argv[2])
        return 0
    if not torch.cuda.is_available():
        print(
            f"error: torch {torch.__version__} in {sys.executable} sees no CUDA device\n"
            "  check nvidia-smi, or set PYTHON to an interpreter with a CUDA build of torch",
            file=sys.stderr,
        )
        return 3
    print(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}", flush=True)
    return run_checks(choose_devices(["cuda:0"])[0])


if __name__ == "__main__":
    sys.exit(main())
