"""Say what a process does before its first step, from the functions on its threads' stacks."""

from __future__ import annotations

from time import monotonic

from .outbox import outbox
from .stacks import current_frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

# Each activity's functions, by module. When stacks show several activities, the first listed wins:
# loading weights may download them, and compiling imports much.
_FUNCTIONS = {
    "downloading": {
        "huggingface_hub.file_download": "http_get xet_get",
        "datasets.download.download_manager": "download",
        "torch.hub": "download_url_to_file",
        "urllib.request": "urlretrieve",
    },
    "compiling": {
        "torch._dynamo.convert_frame": "_compile",
        "torch._inductor.compile_fx": "compile_fx compile_fx_inner",
        "torch._inductor.runtime.triton_heuristics": "autotune_to_one_config",
        "torch.utils.cpp_extension": "_jit_compile",
        "triton.compiler.compiler": "compile",
        "triton.runtime.autotuner": "_bench",
        "jax._src.compiler": "compile_or_get_cached",
    },
    "waiting for peers": {
        "torch.distributed.distributed_c10d": "init_process_group new_group barrier "
        "monitored_barrier broadcast all_reduce all_gather all_gather_into_tensor",
        "torch.distributed.elastic.agent.server.api": "_rendezvous",
        "torch.distributed.utils": "_verify_param_shape_across_processes",
    },
    "loading weights": {
        "transformers.modeling_utils": "from_pretrained",
        "diffusers.models.modeling_utils": "from_pretrained",
        "safetensors.torch": "load_file",
        "torch.serialization": "load",
        "torch.nn.modules.module": "load_state_dict",
        "torch.distributed.checkpoint.state_dict_loader": "load",
        "keras.src.saving.saving_api": "load_model load_weights",
    },
    "preparing data": {
        "datasets.load": "load_dataset load_from_disk",
        "datasets.arrow_dataset": "map filter",
        "transformers.tokenization_utils_base": "__call__ encode apply_chat_template",
        "torch.utils.data.dataloader": "__iter__ __next__",
    },
    "importing": {"_frozen_importlib": "_find_and_load", "importlib._bootstrap": "_find_and_load"},
}
_ACTIVITIES = {
    (module, function): activity
    for activity, modules in _FUNCTIONS.items()
    for module, functions in modules.items()
    for function in functions.split()
}
# A process that never steps, such as a launcher, is sampled less often after a while, and then not.
_SLOW_AFTER, _SLOW_INTERVAL, _STOP_AFTER = 1800.0, 5.0, 86400.0


class Sampler:
    def __init__(self) -> None:
        self._started = self._sampled = monotonic()
        self._activity: str | None = None

    def sample(self) -> None:
        now = monotonic()
        age = now - self._started
        too_soon = age > _SLOW_AFTER and now - self._sampled < _SLOW_INTERVAL
        if outbox.stepped or outbox.connection.gone or too_soon:
            return
        self._sampled = now
        activity = _current_activity() if age < _STOP_AFTER else None
        if activity != self._activity and not outbox.stepped:
            self._activity = activity
            outbox.activity(activity)


def _current_activity() -> str | None:
    seen = set()
    for innermost in current_frames().values():
        frame: FrameType | None = innermost
        while frame:
            seen.add(_ACTIVITIES.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name)))
            frame = frame.f_back
    return next((activity for activity in _FUNCTIONS if activity in seen), None)
