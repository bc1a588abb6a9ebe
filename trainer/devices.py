"""Choosing devices and precision, and placing modules on them."""

import copy
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch._dynamo
from torch import Tensor, nn

from trainer.config.rank_env import RankEnv
from trainer.config.settings import Settings
from trainer.utils.errors import InputError

M = TypeVar("M", bound=nn.Module)
Group = tuple[torch.device, ...]
"""The devices that hold one copy of the target between them, as in `cuda:0+cuda:1`."""

_SPARE_GRAPHS = 16


def assign_gpus(settings: Settings, rank_env: RankEnv) -> Settings:
    """Split a node's GPUs evenly between its ranks. Each rank numbers its own from cuda:0."""
    visible = _gpu_count()
    if rank_env.local_size == 1 or not visible:
        return settings
    share = visible // rank_env.local_size

    def own(name: str) -> str:
        if "+" in name:
            return "+".join(map(own, name.split("+")))
        if name == "cpu":
            return name
        if (index := torch.device(name).index) >= share:
            raise InputError(
                f"a rank has no {name}: this node's {rank_env.local_size} ranks share "
                f"{visible} CUDA device(s), so each has {share}, counted from cuda:0",
                "lower torchrun's --nproc-per-node, or list the devices of one rank only",
            )
        return f"cuda:{rank_env.local_rank * share + index}"

    targets = tuple(map(own, settings.target_devices or ["cuda:0"]))
    drafters = settings.drafter_devices and tuple(map(own, settings.drafter_devices))
    return replace(settings, target_devices=targets, drafter_devices=drafters)


def _gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def as_group(devices: str | torch.device | Group) -> Group:
    if isinstance(devices, str):
        return tuple(map(torch.device, devices.split("+")))
    return (devices,) if isinstance(devices, torch.device) else devices


def group_name(group: Group) -> str:
    return "+".join(map(str, group))


def choose_groups(names: Sequence[str] | None) -> list[Group]:
    """The devices of each target thread."""
    return [tuple(choose_devices([name])) for name in names or ()] or [tuple(choose_devices(None))]


def choose_devices(names: Sequence[str] | None) -> list[torch.device]:
    visible = _gpu_count()
    devices = [d for name in names or ["cuda:0" if visible else "cpu"] for d in as_group(name)]
    for device in devices:
        if device.type == "cuda" and device.index >= visible:
            raise InputError(
                f"there is no {device}: torch {torch.__version__} sees {visible} CUDA device(s)",
                "check nvidia-smi and CUDA_VISIBLE_DEVICES (the visible GPUs are numbered from "
                "cuda:0), or list other devices",
            )
    # cuDNN's attention makes a new plan for each length, and lengths change with every batch
    # and decoded token. The switch is global, so it is set before any thread starts.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return devices


def choose_dtype(name: str | None, devices: Sequence[torch.device]) -> torch.dtype:
    if name is not None:
        return torch.bfloat16 if name == "bfloat16" else torch.float32
    native = all(d.type == "cuda" and torch.cuda.get_device_capability(d)[0] >= 8 for d in devices)
    return torch.bfloat16 if native else torch.float32


def memory_of(device: torch.device) -> float:
    """All of a device's bytes. For the host, that is with swap, and unlimited except on Linux."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    totals, container = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")
    if not totals.exists():
        return math.inf
    kib = dict(re.findall(r"(\w+)Total: +(\d+) kB", totals.read_text()))
    limit = container.read_text().strip() if container.exists() else "max"
    ram = min(1024 * int(kib["Mem"]), math.inf if limit == "max" else int(limit))
    return ram + 1024 * int(kib.get("Swap", 0))


def weight_bytes(*modules: nn.Module) -> int:
    return sum(weight.nbytes for weight in nn.ModuleList(modules).parameters())


def current(device: torch.device) -> AbstractContextManager[Any]:
    """Make `device` this thread's current one: Triton launches its kernels there."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@contextmanager
def on_streams(streams: Iterable[Any]) -> Iterator[None]:
    """Make each CUDA stream the current one of its GPU, for this thread."""
    with ExitStack() as stack:
        for stream in streams:
            # Leaving a stream alone would go back to cuda:0, and open a context there.
            stack.enter_context(current(stream.device))
            stack.enter_context(torch.cuda.stream(stream))
        yield


def recompile_limit(devices: Sequence[torch.device]) -> Any:
    """Make room in Dynamo's cache for each device's graphs. Each thread must enter this itself.

    Past the limit a function runs eagerly, and eager flex builds the whole matrix of scores.
    """
    return torch._dynamo.config.patch(recompile_limit=_SPARE_GRAPHS + 2 * len(devices))


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a small tensor to `device`, without waiting for the kernels that are queued there."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def precision(like: Tensor) -> AbstractContextManager[Any]:
    """Autocast matrix products to the dtype of `like`. Each thread must enter this itself."""
    if like.dtype == torch.bfloat16 and torch.amp.is_autocast_available(like.device.type):
        return torch.autocast(like.device.type, torch.bfloat16)
    return nullcontext()


def copy_to(
    module: M,
    device: torch.device,
    *,
    share: bool,
    elsewhere: Mapping[nn.Module, torch.device] | None = None,
) -> M:
    """Copy `module` to `device`, without a temporary copy on its current device.

    With `share`, tensors that are already in place keep their storage. `elsewhere` names parts of
    the module that go to other devices.
    """
    parts: list[tuple[nn.Module, torch.device]] = [(module, device), *(elsewhere or {}).items()]
    buffers = {id(b): (b, home) for part, home in parts for b in part.buffers()}
    weights = {id(p): (p, home) for part, home in parts for p in part.parameters()}
    moved: dict[int, Any] = {key: b.to(home, copy=not share) for key, (b, home) in buffers.items()}
    for key, (p, home) in weights.items():
        moved[key] = nn.Parameter(p.detach().to(home, copy=not share), p.requires_grad)
    return copy.deepcopy(module, moved)


@contextmanager
def sharing_cores(devices: Sequence[torch.device]) -> Iterator[None]:
    """Split the cores between the CPU threads, each of which would otherwise claim them all."""
    cores = torch.get_num_threads()
    workers = sum(device.type == "cpu" for device in devices)
    torch.set_num_threads(max(1, cores // max(1, workers)))
    try:
        yield
    finally:
        torch.set_num_threads(cores)
