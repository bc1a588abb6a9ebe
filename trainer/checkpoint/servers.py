"""Which servers can use a drafter, as read in the sources that docs/trainer/serving.md lists."""

from trainer.checkpoint.metadata import Record

VLLM, SGLANG, LLAMA_CPP = SERVERS = ("vLLM 0.36", "SGLang 1.0.1", "llama.cpp f5e6915")

_NO_TAPS = "it does not hand this family's layer outputs to a drafter"
# A target's `model_type`, without any `_text` -> the servers that cannot draft for it, and why.
FAMILIES: dict[str, dict[str, str]] = {
    "gemma3": dict.fromkeys(SERVERS, _NO_TAPS),
    "gpt_oss": {},
    "llama": {},
    "mistral": {},
    "phi3": {LLAMA_CPP: _NO_TAPS},
    "qwen2": {SGLANG: _NO_TAPS, LLAMA_CPP: _NO_TAPS},
    "qwen3": {},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "qwen3_moe": {LLAMA_CPP: "its converter fails, unless --target-model-dir is a dense Qwen3"},
    "qwen3_next": {},
}
# llama.cpp uses these defaults of YaRN, whatever a drafter's config says.
_YARN = {"attention_factor": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def family(record: Record) -> str:
    """The target's family, which a checkpoint from release 0.2.0 does not name."""
    return str(record.target.get("family", "")).removesuffix("_text")


def obstacles(record: Record) -> dict[str, str]:
    """The servers that are known not to work with this drafter, each with the reason."""
    found, shape = {}, record.drafter
    candidates = shape.get("selector_top_k", 0)
    if shape["hidden_size"] < (width := candidates * (candidates + 1)):
        found[LLAMA_CPP] = f"for DFlash2 it needs a target whose hidden size is {width} or more"
    scaling = shape.get("rope_scaling", {})
    if scaling.get("rope_type") == "llama3":
        found[LLAMA_CPP] = "its converter drops the drafter's llama3 RoPE scaling"
    if ignored := [key for key, usual in _YARN.items() if scaling.get(key, usual) != usual]:
        found[LLAMA_CPP] = f"it ignores {', '.join(ignored)} in the drafter's RoPE scaling"
    return found | FAMILIES.get(family(record), {})


def summary(record: Record) -> list[str]:
    """Sentences that say which servers can use the drafter, and why the others cannot."""
    blocked = obstacles(record)
    lines = [
        f"{name} cannot use this drafter: {blocked[name]}" for name in SERVERS if name in blocked
    ]
    others = ", ".join(name for name in SERVERS if name not in blocked)
    if family(record) not in FAMILIES:
        return [f"not known whether these can draft for this target's family: {others}", *lines]
    return [f"servers that can use this drafter: {others or 'none'}", *lines]
