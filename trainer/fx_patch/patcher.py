"""Making FX's replacements of `nn.Module`'s methods thread-local."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch

from trainer.fx_patch.state import _fx, _fx_thread, _lock, names_in


class _Method:
    """A method of nn.Module that each thread can replace for itself.

    The class holds a dispatcher only while some thread has a replacement. At other times it is
    untouched, so modules pay nothing and Dynamo finds the method that it expects.
    """

    def __init__(self, name: str) -> None:
        from torch._dynamo.eval_frame import skip_code

        self._name = name
        self._original = getattr(torch.nn.Module, name)
        self._users: set[int] = set()
        self._compilers: list[int] = []
        self._pinned = False
        self._thread = thread = threading.local()

        def dispatch(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            return (getattr(thread, "method", None) or self._original)(module, *args, **kwargs)

        # Otherwise a compiled function with a graph break would compile the dispatcher too.
        skip_code(dispatch.__code__)
        self._dispatch = wraps(self._original)(dispatch)

    def swap(self, method: Callable[..., Any] | None) -> Callable[..., Any] | None:
        """Set this thread's replacement, or None for none, and return the one before."""
        with _lock:
            before: Callable[..., Any] | None = getattr(self._thread, "method", None)
            self._thread.method = method
            (self._users.add if method else self._users.discard)(threading.get_ident())
            self._update_class()
            return before

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Dynamo looks a method up again to build guards, so a dispatcher it saw must stay."""
        with _lock:
            self._compilers.append(threading.get_ident())
            self._update_class()
        try:
            yield
        finally:
            with _lock:
                self._compilers.remove(threading.get_ident())
                self._update_class()

    def _update_class(self) -> None:
        seen = any(self._users - {compiler} for compiler in self._compilers)
        self._pinned = bool(self._compilers) and (self._pinned or seen)
        wanted = bool(self._users) or self._pinned
        present = getattr(torch.nn.Module, self._name)
        if wanted and present is not self._dispatch:
            self._original = present
            setattr(torch.nn.Module, self._name, self._dispatch)
        elif not wanted and present is self._dispatch:
            setattr(torch.nn.Module, self._name, self._original)


class _MethodPatch:
    """One trace's replacement of a `_Method`, with the interface of FX's own patches."""

    def __init__(self, method: _Method, replacement: Callable[..., Any]) -> None:
        self._method, self._replacement = method, replacement
        self.patch()

    def patch(self) -> None:
        self._before = self._method.swap(self._replacement)

    def revert(self) -> None:
        self._method.swap(self._before)


class _Traces:
    """The traces in progress, in all threads.

    FX also wraps plain functions such as `math.sqrt`, in dicts that all threads share. A wrapper
    is harmless to a thread that is not tracing, but a second trace may rely on it. So once traces
    overlap, the wrappers stay until the last one ends.
    """

    def __init__(self) -> None:
        self._threads: list[int] = []
        self._overlapped = False
        self.shared: list[Any] = []

    def enter(self) -> None:
        with _lock:
            self._threads.append(threading.get_ident())
            self._overlapped |= len(set(self._threads)) > 1

    def revertible(self, patcher: Any) -> list[Any]:
        """The patches that a trace can take back without harming another."""
        return [
            p for p in patcher.patches_made if isinstance(p, _MethodPatch) or not self._overlapped
        ]

    def leave(self, patcher: Any) -> None:
        with _lock:
            self._threads.remove(threading.get_ident())
            patches = self.revertible(patcher)
            reverted = set(map(id, patches))
            self.shared = [patch for patch in self.shared if id(patch) not in reverted]
            if not self._threads:
                patches, self.shared, self._overlapped = self.shared + patches, [], False
            for patch in reversed(patches):
                patch.revert()


def isolate_patcher() -> bool:
    from torch._dynamo import convert_frame

    dynamo: Any = convert_frame
    users = [getattr(_fx, name, None) for name in ("_new_patcher", "_maybe_revert_all_patches")]
    if not (
        all("CURRENT_PATCHER" in names_in(user) for user in users)
        and {"_new_patcher", "patch_method"} <= names_in(_fx.Tracer.trace)
        and hasattr(_fx, "_Patcher")
        and hasattr(dynamo, "_compile")
    ):
        return False
    methods = {name: _Method(name) for name in ("__call__", "__getattr__")}
    traces = _Traces()

    class Patcher(_fx._Patcher):  # type: ignore[misc]
        def patch(self, *args: Any, **kwargs: Any) -> None:
            self._shared(super().patch, *args, **kwargs)

        def patch_method(self, cls: type, name: str, new_fn: Any, deduplicate: bool = True) -> None:
            if cls is torch.nn.Module and name in methods:
                self.patches_made.append(_MethodPatch(methods[name], new_fn))
            else:
                self._shared(super().patch_method, cls, name, new_fn, deduplicate)

        def _shared(self, make: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            with _lock:
                known = len(self.patches_made)
                make(*args, **kwargs)
                traces.shared += self.patches_made[known:]

    @contextmanager
    def new_patcher() -> Iterator[Any]:
        outer, patcher = _fx_thread.patcher, Patcher()
        _fx_thread.patcher = patcher
        traces.enter()
        try:
            yield patcher
        finally:
            traces.leave(patcher)
            _fx_thread.patcher = outer

    @contextmanager
    def without_patches() -> Iterator[None]:
        """Dynamo lifts the patches of an enclosing trace while it compiles."""
        with _lock:
            lifted = traces.revertible(_fx_thread.patcher) if _fx_thread.patcher else []
            for patch in reversed(lifted):
                patch.revert()
        try:
            yield
        finally:
            with _lock:
                for patch in lifted:
                    patch.patch()

    _fx._new_patcher, _fx._maybe_revert_all_patches = new_patcher, without_patches
    for method in methods.values():
        dynamo._compile = method.compiling()(dynamo._compile)
    return True
