"""Translating the config.json of other trainers' drafters into the layout of our export.

A key that would change the model, and that this trainer lacks, raises ValueError. To ignore it
would give plausible figures for another model than the one that was published.
"""

import math
from typing import Any

from trainer.model import DFLASH2_SIZES

Config = dict[str, Any]

# Each with the only value that this model implements. A null stands for that value.
_SUPPORTED = {
    "hidden_act": "silu",
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "final_logit_softcapping": None,
    "partial_rotary_factor": 1,
    "is_neox_style": True,
    "attention_bias": False,
    "mlp_bias": False,
    "attention_sink_bias": False,
    "attention_value_scale": 1,
    "sample_from_anchor": False,
    "quantization_config": None,
}
_METHOD_KEYS = {
    *(*_SUPPORTED, *DFLASH2_SIZES, "block_size", "mask_token_id", "target_layer_ids"),
    *("num_target_layers", "is_causal", "causal", "use_swa", "swa_window_size", "draft_vocab_size"),
}
_CONTEXT = "original_max_position_embeddings"
_ROPE_KEYS = "rope_type", "type", "rope_theta", "partial_rotary_factor", _CONTEXT
# The kinds of RoPE scaling that do not depend on a text's length: their needed and optional keys.
_SCALINGS = {
    "linear": (("factor",), ()),
    "llama3": (("factor", _CONTEXT, "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (("factor", _CONTEXT), ("attention_factor", "beta_fast", "beta_slow", "truncate")),
}
# What else speculators writes at the top level. The first row shapes the model.
_SPECULATORS_KEYS = {
    *("aux_hidden_state_layer_ids", "sliding_window_non_causal", "transformer_layer_config"),
    *("speculators_model_type", "speculators_config", "speculators_version", "max_anchors"),
    *("target_hidden_size", "architectures", "auto_map", "dtype", "torch_dtype", "model_type"),
    *("tie_word_embeddings", "transformers_version", "has_no_defaults_at_init", "use_cache"),
}


def is_speculators(stored: Config) -> bool:
    return "speculators_model_type" in stored


def flattened(stored: Any) -> Config:
    """Return the keys of our export, with the nested ones at the top level."""
    values = _from_speculators(stored) if is_speculators(stored) else {**stored}
    _refuse_unknown(values.get("dflash_config") or {}, _METHOD_KEYS)
    for nested in ("rope_scaling", "rope_parameters", "dflash_config"):
        inner = values.get(nested) or {}
        values |= {key: value for key, value in inner.items() if value is not None}
    values["rope_scaling"] = _rope_scaling(values)
    for key, supported in (_SUPPORTED | {"draft_vocab_size": values["vocab_size"]}).items():
        _require(key, values.get(key), supported)
    if values.get("use_swa"):  # Model-Optimizer, which leaves `layer_types` as full attention.
        values["use_sliding_window"] = True
        values["sliding_window"] = values.get("swa_window_size") or values.get("sliding_window")
        if "sliding_attention" not in (values.get("layer_types") or ()):
            values["layer_types"] = ["sliding_attention"] * values["num_hidden_layers"]
            values.setdefault("causal", False)
    return {"num_target_layers": 0} | values


def _rope_scaling(values: Config) -> Config | None:
    """As in transformers, the older `rope_scaling` outranks `rope_parameters`."""
    stored = values.get("rope_scaling") or values.get("rope_parameters") or {}
    kind = stored.get("rope_type") or stored.get("type") or values.get("rope_type") or "default"
    if kind == "default":
        return None
    if str(kind) not in _SCALINGS:
        known = ", ".join(_SCALINGS)
        raise ValueError(f"its rope_type is {kind}, but this trainer implements default, {known}")
    needed, optional = _SCALINGS[kind]
    _refuse_unknown(stored, {*needed, *optional, *_ROPE_KEYS})
    given = {_CONTEXT: values["max_position_embeddings"]}
    given |= {key: value for key, value in stored.items() if value is not None}
    scaling = {key: given[key] for key in (*needed, *given.keys() & optional)}
    for key, value in scaling.items():
        if key != "truncate" and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise ValueError(f"its RoPE {key} is {value!r}, not a number above 0")
    return {"rope_type": kind, **dict(sorted(scaling.items()))}


def _from_speculators(stored: Config) -> Config:
    method = stored["speculators_model_type"]
    if method not in ("dflash", "dflash2"):
        raise ValueError(f"its speculators_model_type is {method}, not dflash or dflash2")
    _refuse_unknown(stored, _METHOD_KEYS | _SPECULATORS_KEYS)
    values = {**stored["transformer_layer_config"]}
    values |= {key: value for key, value in stored.items() if key in _METHOD_KEYS}
    _require("target_hidden_size", stored.get("target_hidden_size"), values["hidden_size"])
    # These ids count the embedding as layer 0.
    values["target_layer_ids"] = [i - 1 for i in stored["aux_hidden_state_layer_ids"]]
    values["use_sliding_window"] = True
    if stored.get("sliding_window_non_causal", method == "dflash2"):
        values["is_causal"] = False
    return values


def _require(key: str, value: Any, supported: Any) -> None:
    if value is not None and value != supported:
        raise ValueError(f"its {key} is {value}, but this trainer implements only {supported}")


def _refuse_unknown(values: Config, known: set[str]) -> None:
    """A key that is null, false or 0 is taken to be switched off."""
    if unknown := sorted(key for key, value in values.items() if value and key not in known):
        raise ValueError(f"it sets {', '.join(unknown)}, which this trainer does not implement")
