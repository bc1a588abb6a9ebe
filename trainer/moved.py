"""Names that release 0.2.0 had elsewhere. Each still works, with a DeprecationWarning.

An import hook serves them from one table, so that no other module mentions an old name.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, ModuleType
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
    "target": _into("target.loading:", "Target") | _into("target.family:", "is_hybrid"),
    "target.kv_cache:Cache": {"allow_forgetting": "enable_rewind", "forget": "rewind"},
    "target.loading:Target": {"wording": "tokenizer_fingerprint"},
    "target.recurrent": {"InTurns": "Serialized"},
    "target.response_workers": {"responders": "response_workers"},
    "target.proposer:Proposer": {"vocabulary": "frozen_head"},
    "training.plan:Plan": {"place": "rank_env", "shares_a_card": "shares_a_gpu"},
    "training.state:Run": {"disks": "folders", "served": "export_folder"},
    "training.transfer": {"Courier": "DeviceTransfer", "Parcel": "TransferredBatch"},
    "training.transfer:TransferredBatch": {"open": "wait"},
    "utils.files": {"Taken": "Locked"},
    "utils.log": {"Pace": "Throttle"},
    "utils.threads": {"Crew": "ThreadGroup"},
    "utils.threads:ThreadGroup": {"dismiss": "stop"},
}


def install() -> None:
    # First, so that a file left behind by an older copy of this folder is never imported.
    sys.meta_path.insert(0, _ImportHook())
    vars(sys.modules["trainer"])["__getattr__"] = _old_module


def _warn(owner: str, old: str, new: str, depth: int = 3) -> None:
    warnings.warn(f"{owner}: {old} is deprecated; use {new}", DeprecationWarning, stacklevel=depth)


def _old_module(name: str, depth: int = 3) -> ModuleType:
    if name not in MOVED[""]:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    _warn("trainer", f"trainer.{name}", new := "trainer." + MOVED[""][name], depth)
    return import_module(new)


class _ImportHook(MetaPathFinder, Loader):
    """Makes an old module an alias of the new one, and adds old names to a module as it loads."""

    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != "trainer" or not module:
            return None
        if module in MOVED[""]:
            return ModuleSpec(name, self)
        if all(owner.partition(":")[0] != module for owner in MOVED):
            return None
        if spec := PathFinder.find_spec(name, path):
            spec.loader, spec.loader_state = self, spec.loader
        return spec

    def exec_module(self, module: Any) -> None:
        if real_loader := module.__spec__.loader_state:
            module.__loader__ = module.__spec__.loader = real_loader
            real_loader.exec_module(module)
            _add_old_names(module)
        else:
            sys.modules[module.__name__] = _old_module(module.__name__.partition(".")[2], depth=4)

    def get_code(self, name: str) -> CodeType:
        """For `python -m`. None of these modules does anything when it is run."""
        return compile("", name, "exec")


def _add_old_names(module: Any) -> None:
    for owner, renamed in MOVED.items():
        path, _, name = (label := f"trainer.{owner}").partition(":")
        if path != module.__name__:
            continue
        members: dict[str, Any] = {old: _OldName(label, old, new) for old, new in renamed.items()}
        if not name:
            module.__all__ = [key for key in (*vars(module), *renamed) if not key.startswith("_")]
            # Descriptors work only on a class. cloudpickle then needs to be told it is a module.
            members["__reduce__"] = lambda self: (import_module, (self.__name__,))
            module.__class__ = type("module", (ModuleType,), members)
        elif inspect.isclass(found := getattr(module, name)):
            members["__setstate__"] = functools.partialmethod(_unpickle, renamed)
            for key, member in vars(found).items():
                if (wrapped := _with_old_keywords(member, renamed)) is not member:
                    members[key] = wrapped
            for key, member in members.items():
                setattr(found, key, member)
        else:
            setattr(module, name, _with_old_keywords(found, renamed))


def _unpickle(instance: object, renamed: Mapping[str, str], state: Mapping[str, Any]) -> None:
    vars(instance).update({renamed.get(key, key): value for key, value in state.items()})


class _OldName:
    """Passes reading, setting and deleting on to the new name, so that `mock.patch` works too."""

    def __init__(self, owner: str, old: str, new: str) -> None:
        self._owner, self._old = owner.replace(":", "."), old
        self._module, _, self._new = new.rpartition(":")

    def __get__(self, instance: object, owner: type) -> Any:
        return getattr(self._holder(owner if instance is None else instance), self._new)

    def __set__(self, instance: object, value: object) -> None:
        setattr(self._holder(instance), self._new, value)

    def __delete__(self, instance: object) -> None:
        delattr(self._holder(instance), self._new)

    def _holder(self, asked: Any) -> Any:
        """Warn, and return the module, class or instance that has the new name."""
        holder = import_module(f"trainer.{self._module}") if self._module else asked
        new = f"{holder.__name__}.{self._new}" if inspect.ismodule(holder) else self._new
        _warn(self._owner, self._old, new, depth=4)
        return holder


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
