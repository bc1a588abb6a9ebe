"""Making torch's "is tracing" and "is compiling" flags thread-local."""

import threading
from collections.abc import Iterator
from functools import wraps
from types import ModuleType
from typing import Any

import torch

from trainer.fx_patch.state import _fx, _fx_thread, names_in


def isolate_tracing_flag() -> bool:
    if isinstance(getattr(_fx, "_is_fx_tracing_tls", None), threading.local):
        return True
    readers = {"is_fx_tracing": _is_tracing, "is_fx_symbolic_tracing": _is_symbolic_tracing}
    if not all("_is_fx_tracing_flag" in names_in(getattr(_fx, name, None)) for name in readers):
        return False
    trace = _fx.Tracer.trace

    @wraps(trace)
    def flagged_trace(*args: Any, **kwargs: Any) -> Any:
        before, _fx_thread.tracing = _fx_thread.tracing, True
        try:
            return trace(*args, **kwargs)
        finally:
            _fx_thread.tracing = before

    _fx.Tracer.trace = flagged_trace
    # Functions compiled earlier hold the readers in closures, so the code is swapped, not the
    # name. It then runs with the FX module's globals, where `install` has put `_fx_thread`.
    for name, reader in readers.items():
        getattr(_fx, name).__code__ = reader.__code__
    # Higher-order operators such as flex clear this flag.
    _redirect(_fx, "_is_fx_tracing_flag", "tracing")
    return True


def _is_tracing() -> bool:
    return _fx_thread.tracing


def _is_symbolic_tracing() -> bool:
    return _fx_thread.tracing and not torch.compiler.is_compiling()


def _redirect(module: ModuleType, flag: str, state: str) -> None:
    """Make `module.flag` mean this thread's `state`, for code outside the module that sets it."""
    proxy = property(
        lambda _: getattr(_fx_thread, state), lambda _, x: setattr(_fx_thread, state, x)
    )
    module.__class__ = type("_ThreadLocalFlagModule", (ModuleType,), {flag: proxy})


def isolate_compiling_flag() -> bool:
    compiler: Any = torch.compiler
    read = names_in(compiler.is_compiling)
    if any(isinstance(getattr(compiler, name, None), threading.local) for name in read):
        return True
    session = getattr(compiler, "_compile_session_context", None)
    known = session is None or names_in(session) == {"_is_compiling_flag"}
    if "_is_compiling_flag" not in read or not known:
        return False
    compiler._fx_thread = _fx_thread
    # Dynamo knows `is_compiling` by its identity, so here too the code is swapped.
    compiler.is_compiling.__code__ = _is_compiling.__code__
    if session is not None:
        session.__wrapped__.__code__ = _compile_session.__code__
    # torch.export sets this flag.
    _redirect(compiler, "_is_compiling_flag", "compiling")
    return True


def _is_compiling() -> bool:
    # TorchScript compiles this source, and skips only a branch of this form.
    if torch.jit.is_scripting():  # type: ignore[attr-defined]
        return False
    else:  # noqa: RET505
        return _fx_thread.compiling


def _compile_session() -> Iterator[None]:
    before, _fx_thread.compiling = _fx_thread.compiling, True
    try:
        yield
    finally:
        _fx_thread.compiling = before
