"""Checking that all ranks have the same settings, data and target."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from trainer.config.settings import Settings
from trainer.data.dataset import Data
from trainer.data.token_cache import TokenCache
from trainer.distributed.collectives import Ranks
from trainer.model import DrafterConfig
from trainer.target.loading import Target
from trainer.training.plan import Plan
from trainer.utils import log
from trainer.utils.errors import InputError

# Paths are compared by their content instead. The other settings here do not affect the result.
_MAY_DIFFER = (
    *("target", "data", "output", "drafter", "checkpoint", "token_cache", "held_out_data"),
    *("target_devices", "drafter_devices", "prepare_batch_size", "keep_checkpoints", "trackers"),
    *("fast", "cuda_graphs"),
)


def require_same_inputs(
    ranks: Ranks, settings: Settings, plan: Plan, data: Data, held_out: Data | None
) -> None:
    facts = {name: value for name, value in asdict(settings).items() if name not in _MAY_DIFFER}
    # These defaults depend on a rank's devices.
    facts |= {"batch_tokens": plan.shape.tokens, "anchors": plan.shape.anchors}
    facts["dtype"] = str(plan.dtype).removeprefix("torch.")
    for name, rows in (("data", data), ("held_out_data", held_out)):
        facts[name] = f"{rows.count} rows (content {rows.fingerprint})" if rows else "none"
    _require_same(ranks, facts, "give every rank the same settings and the same rows")


def require_same_target(ranks: Ranks, target: Target) -> None:
    facts = {"the target's weights": target.fingerprint}
    facts["its tokenizer and chat template"] = target.tokenizer_fingerprint
    _require_same(ranks, facts, "give every rank the same revision of the same target")


def require_same_drafter(ranks: Ranks, config: DrafterConfig) -> None:
    facts = {f"the drafter's {name}": value for name, value in asdict(config).items()}
    _require_same(ranks, facts, "give every rank the same target and the same --init-from drafter")


def require_same_tokens(
    ranks: Ranks, training: TokenCache, held_out: Sequence[TokenCache], *, answered: bool
) -> None:
    """Compare the token caches. `answered` means that each node generated its own responses."""
    facts = {
        name: " + ".join(f"{c.tally.tokens} (content {c.fingerprint})" for c in caches) or "none"
        for name, caches in (("tokens", [training]), ("held-out tokens", held_out))
    }
    advice = "install the same transformers everywhere, and remove each token cache"
    if answered:
        advice = (
            "the target answered differently on two nodes: copy responses.jsonl and any "
            "held-out-*.jsonl from one output to the others, and remove their token caches"
        )
    _require_same(ranks, facts, advice)


def _require_same(ranks: Ranks, facts: Mapping[str, Any], advice: str) -> None:
    """Raise on every rank, listing each difference, unless all ranks have the same facts."""
    gathered = ranks.gather(facts, "comparing the ranks")
    differences = []
    for name in dict.fromkeys(name for theirs in gathered for name in theirs):
        holders: dict[str, list[int]] = {}
        for rank, theirs in enumerate(gathered):
            value = theirs.get(name)
            holders.setdefault("the default" if value is None else str(value), []).append(rank)
        if len(holders) > 1:
            sides = (f"{value} on {_named(members)}" for value, members in holders.items())
            differences.append(f"{name}: {', '.join(sides)}")
    if differences:
        raise InputError("\n  ".join(["the ranks differ", *differences]), advice)


def _named(members: list[int]) -> str:
    first, *others = members
    return f"rank {first}" + (f" and {log.count(len(others), 'other')}" if others else "")
