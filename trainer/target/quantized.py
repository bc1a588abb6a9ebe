"""Quantized checkpoints, which transformers expands to plain weights as it loads them.

From then on such a target is like any other, on any device, and needs no special kernel.
"""

import importlib.util
import inspect
import re
from collections.abc import Collection
from typing import Any

import transformers
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from trainer.utils.errors import InputError, install_command, missing_packages

# The methods that transformers can expand, each with the modules that it needs for that.
_NEEDS = {"fp8": ["accelerate"], "mxfp4": [], "compressed-tensors": ["compressed_tensors"]}

_UNQUANTIZED = (
    "use its unquantized original, or an FP8, MXFP4 or compressed-tensors checkpoint; "
    "the drafter can still be served beside this one"
)


def expand_on_loading(name: str, stored: Any) -> str | None:
    """Change a stored config so that its weights load expanded. Returns their method, if any."""
    text = stored.get_text_config()
    found = getattr(stored, "quantization_config", None) or vars(text).get("quantization_config")
    if not found:
        return None
    method: str = found.get("quant_method", "an unnamed method")
    if method not in _NEEDS:
        raise InputError(
            f"{name} is quantized with {method}, which cannot be expanded", _UNQUANTIZED
        )
    if missing := [module for module in _NEEDS[method] if not importlib.util.find_spec(module)]:
        packages = [module.replace("_", "-") for module in missing]
        raise missing_packages(f"the {method} checkpoint {name}", packages)
    # transformers has renamed this option for compressed-tensors.
    known = inspect.signature(AUTO_QUANTIZATION_CONFIG_MAPPING[method]).parameters
    found |= {"dequantize": True} if "dequantize" in known else {"run_compressed": False}
    return method


def require_expanded(name: str, model: Any, unused: Collection[str]) -> None:
    """For some formats transformers reads the stored numbers, and leaves their scales unused."""
    left = [key for key in unused if re.search(r"(weight|proj)_(scale|packed|blocks)", key)]
    left = [key for key in left if ".layers." in key]
    left += [key for key, w in model.named_parameters() if w.itemsize == 1 and "scale" not in key]
    if left:
        raise InputError(
            f"transformers {transformers.__version__} did not expand {min(left)} of {name}",
            f"upgrade with: {install_command(['--upgrade', 'transformers'])}; or {_UNQUANTIZED}",
        )
