"""Start watching a framework when the job imports it. The hook never imports one itself."""

from __future__ import annotations

import sys

from .patching import safely, watch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_CONNECTOR = "trainer.connectors.logger_connector.logger_connector"
# The function in frameworks/ that gets each module, once the module has run.
_WATCHERS = {
    "torch": "pytorch.hide_from_compiler",
    "torch.optim.optimizer": "pytorch.watch_optimizers",
    "torch.amp.grad_scaler": "pytorch.watch_loss_scaler",
    "torch.utils.data.dataloader": "pytorch.watch_data_loaders",
    "torch.utils.tensorboard.writer": "trackers.watch_tensorboard",
    "tensorboardX.writer": "trackers.watch_tensorboard",
    "wandb.sdk.wandb_run": "trackers.watch_wandb",
    "accelerate.accelerator": "trackers.watch_accelerate",
    "transformers.trainer": "hf_trainer.watch_trainer",
    "transformers.trainer_jit_checkpoint": "hf_trainer.watch_sigterm",
    "lightning.pytorch.trainer.call": "lightning.watch_hooks",
    "pytorch_lightning.trainer.call": "lightning.watch_hooks",
    f"lightning.pytorch.{_CONNECTOR}": "lightning.watch_logging",
    f"pytorch_lightning.{_CONNECTOR}": "lightning.watch_logging",
    "keras.src.callbacks.callback_list": "keras.watch_callbacks",
}


class FrameworkFinder:
    """An entry of `sys.meta_path` that costs any other import one look-up."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _WATCHERS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                safely(_watch_loader, spec.loader, name)
                return spec
        return None


def _watch_loader(loader: Any, name: str) -> None:
    def loaded(_result: None, module: ModuleType) -> None:
        if module.__name__ == name:  # a zip file's modules share one loader
            vars(loader).pop("exec_module", None)
            file, function = _WATCHERS[name].split(".")
            watchers = __import__(f"{__package__}.frameworks.{file}", fromlist=[function])
            getattr(watchers, function)(module)

    watch(loader, "exec_module", after=loaded)
