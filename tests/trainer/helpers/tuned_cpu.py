"""The tuned CUDA path on a CPU, where its values are real."""

from trainer.tuned.parts import GRAPHS, Part, Tuning

CPU_PARTS = frozenset(Part) - GRAPHS
UNCOMPILED = frozenset({Part.TARGET_ATTENTION, Part.CAST_WEIGHTS})


def use(parts=CPU_PARTS, backend="aot_eager", replace=setattr):
    """Make `--fast auto` choose these parts, whatever the devices."""
    tuning = Tuning(parts, spread_weights=True, backend=backend)
    replace(Tuning, "of", staticmethod(lambda *_, **__: tuning))
