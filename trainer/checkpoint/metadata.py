"""A checkpoint's metadata, and the test of whether new settings continue the same run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_PLAIN: dict[str, Any] = {
    "method": "dflash",
    "sliding_window": None,
    "is_causal": False,
    "rope_scaling": None,
}


@dataclass(frozen=True)
class Record:
    """The content of checkpoint.json. A field with a default may be absent there."""

    step: int
    cursor: int
    """The number of documents drawn so far. With the seed, it is the whole random state."""
    target: dict[str, Any]
    """`name`, `fingerprint` of the weights, `tokenizer`, a hash of vocabulary and template, and
    `family`, its `model_type`. Older checkpoints lack the last. A target whose RoPE changes
    in longer texts also has `context`, the length that it must be served with."""
    data: dict[str, Any]
    """`path`, `rows`, `fingerprint` and `held_out_rows`."""
    drafter: dict[str, Any]
    """The fields of `DrafterConfig`, without those that are at their default."""
    settings: dict[str, Any]
    schedule: dict[str, Any] = field(default_factory=dict)
    """`steps`, `lr` and `warmup_ratio`."""
    skipped_steps: int = 0
    held_out: dict[str, Any] = field(default_factory=dict)
    """The latest validation results, and their `step`."""
    written_by: dict[str, Any] = field(default_factory=dict)
    """`start`, a random id of the launch; `ranks`, a count; `disks`, the output folders' names."""
    packing_window: int = 1
    """The window of the order that `cursor` counts in. A run keeps the one that it began with."""
    baseline: dict[str, Any] = field(default_factory=dict)
    """A warm start's validation results before step 1, and `tokens`, hashes of what it used."""

    @property
    def architecture(self) -> dict[str, Any]:
        """`drafter`, with what it says by leaving a field out."""
        method = "dflash2" if self.drafter.get("selector_rank") else "dflash"
        return _PLAIN | {"method": method} | self.drafter

    @property
    def is_plain(self) -> bool:
        """Whether the drafter is one that release 0.2.0 could have trained."""
        return self.architecture.items() >= _PLAIN.items()

    def conflicts(self, now: "Record") -> list[str]:
        """List the changes that forbid resuming. Devices, batches and schedule may change."""
        found = []
        if self.target["fingerprint"] != now.target["fingerprint"]:
            label = "{name} (weights {fingerprint})".format_map
            found.append(f"target: was {label(self.target)}, now {label(now.target)}")
        elif changes(self.target, now.target, "tokenizer"):
            found.append("target: its tokenizer or its chat template has changed")
        else:
            found += changes(self.architecture, now.architecture, *self.architecture)
        if self.data["fingerprint"] != now.data["fingerprint"]:
            label = "{path} ({rows} rows, content {fingerprint})".format_map
            found.append(f"data: was {label(self.data)}, now {label(now.data)}")
        else:
            found += changes(self.data, now.data, "held_out_rows")
        unset = {"init_from": None, "optimizer": "adamw"}
        found += changes(unset | self.settings, unset | now.settings, *unset)
        return found + changes(self.settings, now.settings, "seed", "thinking")

    def adjustments(self, now: "Record") -> list[str]:
        """List the changes that allow resuming, but alter the rest of the run."""
        shaping = ("batch_tokens", "anchors", "batches_per_step", "loss_weights", "loss_gamma")
        return [
            *changes(self.schedule, now.schedule, *self.schedule),
            *changes(self.settings, now.settings, *shaping, "dtype", "fast"),
        ]


def changes(was: Mapping[str, Any], now: Mapping[str, Any], *keys: str) -> list[str]:
    names = {"num_hidden_layers": "drafter_layers", "intermediate_size": "drafter_mlp_width"}

    def show(value: Any) -> str:
        return "the default" if value is None else str(value)

    return [
        f"{names.get(key, key)}: was {show(was[key])}, now {show(now[key])}"
        for key in keys
        if key in was and key in now and was[key] != now[key]
    ]
