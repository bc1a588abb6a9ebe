"""The `prepare` command: have the target write the responses to train on."""

from pathlib import Path

from trainer.config.settings import Settings
from trainer.data.dataset import Data
from trainer.data.response_file import ForeignLine
from trainer.data.rows import Row
from trainer.target.endpoint_responses import fetch_responses
from trainer.utils import log
from trainer.utils.errors import InputError
from trainer.utils.files import exclusive


def prepare(settings: Settings, data: Data) -> None:
    """Write every row to the output file, with the target's response as its last turn."""
    output = settings.output
    _check_output(output, data.path)
    if answered := sum(bool(row.messages) and not row.needs_response for row in data):
        log.notice(f"prepare: the target rewrites {log.count(answered, 'last response')}")
    if settings.endpoint:
        with exclusive(output, output):
            fetch_responses(map(Row.as_request, data), data.count, settings, output)
    else:
        _generate(settings, data)
    log.notice(f"prepare: the responses are in {output}")


def _generate(settings: Settings, data: Data) -> None:
    # Only here, so that asking a server takes neither torch's time nor its memory.
    from trainer.devices import choose_devices, choose_dtype, choose_groups
    from trainer.target.capacity import require_room
    from trainer.target.loading import Target
    from trainer.target.responses import check_prompts, write_responses

    devices, output = choose_devices(settings.target_devices), settings.output
    target = Target(settings.target, choose_dtype(settings.dtype, devices), settings.thinking)
    target.require_sampling(settings.temperature)
    target.warn_of_slow_paths(devices)
    require_room(target, choose_groups(settings.target_devices))
    check_prompts(data, target, settings)
    with exclusive(output, output):
        try:
            write_responses(map(Row.as_request, data), data.count, target, settings, output)
        except ForeignLine:
            # Release 0.2.0 may have begun the file, from its own reading of the rows.
            if (old := data.as_legacy).fingerprint == data.fingerprint or not old.count:
                raise
            write_responses(map(Row.as_request, old), old.count, target, settings, output)
            log.notice(f"prepare: {output} keeps the older reading of the rows that it began with")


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
