"""Keep an FX trace, such as each torch.compile makes, inside the thread that runs it.

torch shares four things between threads while it traces:

- The "is tracing" flag, until 2.14. It makes every compiled function raise.
- The "is compiling" flag, on which libraries branch.
- Replacements for `nn.Module.__call__` and `__getattr__`, which send every module to the tracer.
- `CURRENT_PATCHER`, through which one trace undoes the replacements of another.

`install` makes each of them thread-local, unless this release of torch already does.
"""

import warnings

import torch

from trainer.fx_patch.flags import isolate_compiling_flag, isolate_tracing_flag
from trainer.fx_patch.patcher import isolate_patcher
from trainer.fx_patch.state import _fx, _fx_thread, _lock

__all__ = ["install"]

_SHARED_STATE = {
    "tracing flag": isolate_tracing_flag,
    "compiling flag": isolate_compiling_flag,
    "patcher": isolate_patcher,
}


def install() -> None:
    """Patch torch, once. Internals that are not recognised are left alone, with a warning."""
    with _lock:
        if hasattr(_fx, "_fx_thread"):
            return
        _fx._fx_thread = _fx_thread
        _keep_the_cache_in_order()
        for leak, isolate in _SHARED_STATE.items():
            if not isolate():
                warnings.warn(
                    f"trainer.fx_patch does not know the FX {leak} of torch {torch.__version__}, "
                    "and left it alone. A compile in one thread may fail the others; "
                    "if that happens, install torch 2.13 or 2.14.",
                    RuntimeWarning,
                    stacklevel=2,
                )


def _keep_the_cache_in_order() -> None:
    """Stop Dynamo from moving each graph that it finds to the front of its function's list.

    Another thread that is walking the list would skip that graph, and compile it again.
    """
    if set_lru := getattr(torch._C._dynamo.eval_frame, "_set_lru_cache", None):
        set_lru(False)
