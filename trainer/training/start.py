"""The drafter that a run starts from: a random one, or the one that `--init-from` names."""

from contextlib import suppress
from dataclasses import dataclass, replace

from torch import Tensor

from trainer.checkpoint import storage
from trainer.checkpoint.hf_format import config_from, load_config, load_drafter
from trainer.config.settings import Settings, flag
from trainer.model import Drafter, DrafterConfig
from trainer.target.drafter_config import drafter_config, require_fit, with_method, with_window
from trainer.target.loading import Target
from trainer.utils import log
from trainer.utils.errors import InputError
from trainer.utils.seeds import generator

# The settings that a trained drafter's weights decide, each with its field of DrafterConfig.
_FIXED = {
    "drafter_layers": "num_hidden_layers",
    "drafter_mlp_width": "intermediate_size",
    "target_layer_ids": "target_layer_ids",
    "mask_token_id": "mask_token_id",
}


@dataclass(frozen=True)
class Start:
    settings: Settings
    """The run's settings, with the drafter's block size and depth where none were given."""
    trained: DrafterConfig | None = None

    @staticmethod
    def of(settings: Settings) -> "Start":
        """Read the drafter's config, but not its weights."""
        if not (source := settings.init_from):
            return Start(settings)
        trained = _resumed_config(settings) or load_config(source)
        settings = replace(
            settings,
            block_size=settings.block_size or trained.block_size,
            drafter_layers=settings.drafter_layers or trained.num_hidden_layers,
        )
        fixed = _FIXED | ({"method": "method"} if trained.method == "dflash2" else {})
        for name, field in fixed.items():
            if (given := getattr(settings, name)) not in (None, own := getattr(trained, field)):
                raise InputError(
                    f"{name} is {given}, but the drafter in {source} has {own}",
                    f"leave {flag(name)} out of the command, and `{name}:` out of the recipe",
                )
        return Start(settings, trained)

    def config(self, target: Target) -> DrafterConfig:
        settings, trained = self.settings, self.trained
        if not trained:
            return drafter_config(target, settings)
        require_fit(trained, target, str(settings.init_from))
        if trained.is_causal is None:
            log.notice(
                f"{settings.init_from} has no is_causal, and servers differ on which of its layers "
                "are causal: it is trained and exported with is_causal false"
            )
        config = replace(
            trained,
            num_target_layers=target.config.num_hidden_layers,
            is_causal=bool(trained.is_causal),
            block_size=settings.block_size,
            sliding_window=None,
            sliding_layers=(),
        )
        config = with_window(config, settings.sliding_window or trained.sliding_window)
        if not settings.sliding_window:
            config = replace(config, sliding_layers=trained.sliding_layers)
        if settings.method not in (None, trained.method):
            config = with_method(config, settings.method)
        if (config.block_size, config.limits) != (trained.block_size, trained.limits):
            log.notice(
                f"this run changes the block size or the mask of {settings.init_from}, so the "
                "validation before training is not that drafter's own: compare the two with eval"
            )
        return config

    def trained_weights(self, config: DrafterConfig) -> dict[str, Tensor] | None:
        if not (source := self.settings.init_from):
            return None
        log.notice(f"reading the drafter in {source}")
        trained = load_drafter(source)
        if trained.config.method == config.method:
            return trained.state_dict()
        # The parts that DFlash2 adds start without effect.
        added = Drafter(config, generator(self.settings.seed, "weights")).state_dict()
        return added | trained.state_dict()


def _resumed_config(settings: Settings) -> DrafterConfig | None:
    """A run resumes from its own checkpoint, even if its first drafter has changed or gone."""
    for folder in reversed(storage.folders(settings.output)):
        with suppress(storage.Damaged):
            record = storage.read(folder, needed=()).record
            if record.settings.get("init_from") == settings.init_from:
                return config_from(record.drafter)
    return None
