"""The `prepare` command: have the target write the responses to train on."""

from pathlib import Path

from trainer.config.settings import Settings
from trainer.data.dataset import Data
from trainer.data.rows import Row
from trainer.devices import choose_devices, choose_dtype
from trainer.target.loading import Target
from trainer.target.responses import check_prompts, write_responses
from trainer.utils import log
from trainer.utils.errors import InputError
from trainer.utils.files import exclusive


def prepare(settings: Settings, data: Data) -> None:
    """Write every row to the output file, with the target's response as its last turn."""
    output = settings.output
    _check_output(output, data.path)
    devices = choose_devices(settings.target_devices)
    target = Target(settings.target, choose_dtype(settings.dtype, devices), settings.thinking)
    target.warn_of_slow_paths(devices)
    if answered := sum(bool(row.messages) and not row.needs_response for row in data):
        log.notice(f"prepare: the target rewrites {log.count(answered, 'last response')}")
    check_prompts(data, target, settings)
    with exclusive(output, output):
        write_responses(map(Row.as_request, data), data.count, target, settings, output)
    log.notice(f"prepare: the responses are in {output}")


def _check_output(output: Path, data: Path) -> None:
    if data.exists() and output.exists() and output.samefile(data):
        raise InputError(f"{output} is the data file itself", "choose another --output")
    if data.exists() and output.parent.exists() and output.parent.samefile(data):
        raise InputError(f"{output} would become a shard of {data}", "choose another --output")
    if output.suffix.lower() in (".gz", ".parquet"):
        raise InputError(
            f"prepare writes plain JSONL, so that a rerun can continue it, not {output.suffix}",
            "give --output a name that ends in .jsonl",
        )
