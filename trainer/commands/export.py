"""The `export` command: write the servable drafter of a checkpoint."""

from trainer.checkpoint import storage
from trainer.checkpoint.export import FILES, export
from trainer.checkpoint.hf_format import config_from
from trainer.config.settings import Settings
from trainer.model import Drafter
from trainer.utils import log
from trainer.utils.errors import InputError


def export_checkpoint(settings: Settings) -> None:
    """Export one checkpoint. This needs neither the target nor the data."""
    source, folder, needed = settings.checkpoint, settings.output, ["model.safetensors"]
    if taken := [name for name in FILES if (folder / name).exists()]:
        raise InputError(f"{folder} already holds {', '.join(taken)}", "choose another --output")
    if (source / "checkpoint.json").exists():
        saved: storage.Checkpoint | None = storage.read(source, needed)
    else:
        saved = storage.latest(source.parent if source.name == "checkpoints" else source, needed)
    if saved is None:
        raise InputError(
            f"{source} holds no checkpoint",
            "--checkpoint takes a run's folder, or one such as RUN/checkpoints/step-00000500",
        )
    export(Drafter(config_from(saved.record.drafter), saved.weights()), saved.record, folder)
    log.notice(f"the drafter of step {saved.record.step} is in {folder}")
