"""Names that release 0.2.0 had elsewhere. Each still works, with a DeprecationWarning.

An import hook serves them from one table, so that no other module mentions an old name.
"""

import functools
import inspect
import pkgutil
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


def _into(prefix: str, *names: str) -> dict[str, str]:
    return {name: prefix + name for name in names}


# Today's owner -> {old name: new name}, with paths from `trainer` in the form "module:name".
# The owner is the package itself (""), a module, a class or a function. In a class, a name stands
# for the attribute and for any method's parameter; in a function, for the parameter.
MOVED: dict[str, dict[str, str]] = {
    "": {
        **_into("checkpoint.", "export"),
        **_into("commands.", "bench", "evaluate", "prepare", "train"),
        **_into("config.", "recipe", "settings"),
        **_into("data.", "chat", "rows"),
        **_into("distributed.", "buckets", "watchdog"),
        **_into("target.", "generation", "recurrent"),
        **_into("training.", "loop", "metrics", "pipeline", "plan", "trackers"),
        **_into("utils.", "errors", "files", "log", "seeds", "signals"),
        "agreement": "training.rank_checks",
        "architecture": "target.drafter_config",
        "batches": "data.packing",
        "cache": "target.kv_cache",
        "card": "checkpoint.model_card",
        "corpus": "training.splits",
        "courier": "training.transfer",
        "crew": "utils.threads",
        "disks": "checkpoint.replication",
        "documents": "data.tokenization",
        "exchange": "distributed.grad_sync",
        "held_out": "training.validation",
        "place": "config.rank_env",
        "ranks": "distributed.collectives",
        "record": "checkpoint.metadata",
        "records": "data.readers",
        "responders": "target.response_workers",
        "run": "training.state",
        "served": "checkpoint.hf_format",
        "sharding": "distributed.sharded_optimizer",
        "speculation": "target.speculative",
        "taps": "target.hidden_states",
        "text": "utils.text_io",
        "tokens": "data.token_cache",
        "vocabulary": "lm_head",
        "waits": "training.timing",
    },
    "checkpoint": {
        **_into("checkpoint.storage:", "FORMAT", "Checkpoint", "Damaged", "read", "latest"),
        **_into("checkpoint.storage:", "write", "prune", "folders", "folder_of", "set_aside_after"),
        "none_whole": "checkpoint.storage:no_intact_checkpoint",
    },
    "checkpoint.export": {"export_checkpoint": "commands.export:export_checkpoint"},
    "checkpoint.replication": {"Disks": "OutputFolders", "Held": "CheckpointId"},
    "checkpoint.replication:OutputFolders": {
        "keepers": "writers",
        "keepers_first": "writers_first",
        "keeps": "is_writer",
        "spread": "replicate",
    },
    "commands.prepare": {"completed": "target.responses:with_responses"},
    "config.rank_env": {"Place": "RankEnv"},
    "data": _into("data.dataset:", "Data", "read_data"),
    "data.tokenization:Tokenizer": {"words": "tokenizer"},
    "devices": {"on_own_cards": "assign_gpus"},
    "devices:assign_gpus": {"place": "rank_env"},
    "distributed.collectives:Ranks": {
        "copy": "broadcast",
        "limit": "set_timeout",
        "meet": "barrier",
        "place": "rank_env",
        "start_join": "start_all_gather",
        "start_split_sum": "start_reduce_scatter",
        "start_sum": "start_all_reduce",
        "table": "all_gather",
        "tell": "broadcast_bytes",
        "use": "choose_backend",
    },
    "distributed.collectives:joined": {"place": "rank_env"},
    "distributed.grad_sync": {"Exchange": "GradientSync"},
    "distributed.grad_sync:GradientSync": {"crew": "threads"},
    "lm_head": {"Vocabulary": "FrozenHead"},
    "loss:accumulate": {"vocabulary": "frozen_head"},
    "loss:backpropagate": {"vocabulary": "frozen_head"},
    "loss:draft": {"vocabulary": "frozen_head"},
    "target": _into("target.loading:", "Target", "is_hybrid"),
    "target.kv_cache:Cache": {"allow_forgetting": "enable_rewind", "forget": "rewind"},
    "target.loading:Target": {"wording": "tokenizer_fingerprint"},
    "target.recurrent": {"InTurns": "Serialized"},
    "target.response_workers": {"responders": "response_workers"},
    "target.speculative:Proposer": {"vocabulary": "frozen_head"},
    "training.plan:Plan": {"place": "rank_env", "shares_a_card": "shares_a_gpu"},
    "training.state:Run": {"disks": "folders", "served": "export_folder"},
    "training.transfer": {"Courier": "DeviceTransfer", "Parcel": "TransferredBatch"},
    "training.transfer:TransferredBatch": {"open": "wait"},
    "utils.files": {"Taken": "Locked"},
    "utils.log": {"Pace": "Throttle"},
    "utils.threads": {"Crew": "ThreadGroup"},
    "utils.threads:ThreadGroup": {"dismiss": "stop"},
}


def _warn(owner: str, old: str, new: str) -> None:
    warnings.warn(f"{owner}: {old} is deprecated; use {new}", DeprecationWarning, stacklevel=3)


class ImportHook(MetaPathFinder, Loader):
    """Makes an old module an alias of the new one, and adds old names to a module as it loads."""

    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package == "trainer" and module in MOVED[""]:
            return ModuleSpec(name, self)
        if package != "trainer" or all(owner.partition(":")[0] != module for owner in MOVED):
            return None
        if (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _LoaderOfOldNames(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        new = "trainer." + MOVED[""][module.__name__.removeprefix("trainer.")]
        _warn("trainer", module.__name__, new)
        sys.modules[module.__name__] = pkgutil.resolve_name(f"{new}:")


class _LoaderOfOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for owner, renamed in MOVED.items():
            path, _, name = f"trainer.{owner}".partition(":")
            if path != module.__name__:
                continue
            if not name:
                vars(module)["__getattr__"] = functools.partial(_module_attribute, module, renamed)
            elif inspect.isclass(found := getattr(module, name)):
                for key, member in list(vars(found).items()):
                    if (wrapped := _with_old_keywords(member, renamed)) is not member:
                        setattr(found, key, wrapped)
                for old, new in renamed.items():
                    setattr(found, old, _OldAttribute(f"{path}.{name}", old, new))
            else:
                setattr(module, name, _with_old_keywords(found, renamed))


def _module_attribute(module: ModuleType, renamed: Mapping[str, str], name: str) -> Any:
    if name == "__all__":
        return [key for key in (*vars(module), *renamed) if not key.startswith("_")]
    if name not in renamed:
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
    new = f"trainer.{to}" if ":" in (to := renamed[name]) else f"{module.__name__}:{to}"
    _warn(module.__name__, name, new.replace(":", "."))
    return pkgutil.resolve_name(new)


class _OldAttribute:
    def __init__(self, owner: str, old: str, new: str) -> None:
        self._names, self._new = (owner, old, new), new

    def __get__(self, instance: object, owner: type) -> Any:
        _warn(*self._names)
        return getattr(owner if instance is None else instance, self._new)

    def __set__(self, instance: object, value: object) -> None:
        _warn(*self._names)
        setattr(instance, self._new, value)


def _with_old_keywords(member: Any, renamed: Mapping[str, str]) -> Any:
    """Wrap a function that has a renamed parameter. Return anything else as it is."""
    function: Callable[..., Any] = getattr(member, "__func__", member)
    parameters = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    if not (keywords := {old: new for old, new in renamed.items() if new in parameters}):
        return member

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for old in keywords.keys() & kwargs.keys():
            _warn(f"{function.__module__}.{function.__qualname__}", old, keywords[old])
            kwargs[keywords[old]] = kwargs.pop(old)
        return function(*args, **kwargs)

    return staticmethod(call) if isinstance(member, staticmethod) else call
