"""Loading the frozen Hugging Face model, and refusing one that would train incorrectly."""

import hashlib
import importlib
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from trainer.data.chat import Chat
from trainer.data.rows import Row
from trainer.target.kv_cache import CACHES_RECURRENT_STATE, REWINDS_RECURRENT_STATE
from trainer.utils import log
from trainer.utils.errors import InputError, install_command
from trainer.utils.files import digest

_FAMILIES = ("llama", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_SUPPORTED = "use an unquantized Llama, Qwen3, Qwen3-Next or Qwen3.5 model"
# Module name -> the package whose CUDA kernels recurrent layers use.
_RECURRENT_KERNELS = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d"}


class Target:
    """The target model. Its weights load on first use, so that settings can be checked first."""

    def __init__(self, name: str, dtype: torch.dtype, thinking: bool | None = None) -> None:
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        self.name, self.dtype = name, dtype
        self._source = str(Path(name).expanduser()) if name.startswith("~") else name
        with self._loading("config"):
            stored = transformers.AutoConfig.from_pretrained(self._source, trust_remote_code=False)
        _refuse_unsupported(name, stored)
        # Qwen3.5 comes with a vision tower, which text does not pass through.
        self.config: Any = stored.get_text_config()
        self.context: int = self.config.max_position_embeddings
        with self._loading("tokenizer"):
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                self._source, trust_remote_code=False
            )
        self._check_tokenizer()
        self.stop_ids = self._stop_ids()
        self.chat = Chat(self.tokenizer, self.stop_ids, thinking)

    @cached_property
    def model(self) -> Any:
        log.notice(f"loading {self.name} in {str(self.dtype).removeprefix('torch.')}")
        with self._loading("weights"):
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                self._source,
                dtype=self.dtype,
                attn_implementation="sdpa",
                output_loading_info=True,
                trust_remote_code=False,
            )
        model, report = loaded
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"{self.name} lacks {log.count(len(missing), 'tensor')}, such as {missing[0]}, "
                "which would stay random",
                "download it again, and check tie_word_embeddings in its config.json",
            )
        return model.eval().requires_grad_(False)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of samples of the weights, which does not depend on name, path or dtype."""
        hashed = hashlib.sha256()
        for name, weight in sorted(self.model.named_parameters()):
            # How experts are stacked differs between releases of transformers.
            if ".experts." not in name:
                sample = weight.flatten()[:: weight.numel() // 1024 | 1]
                hashed.update(repr(sample.bfloat16().view(torch.int16).tolist()).encode())
        return hashed.hexdigest()[:16]

    @cached_property
    def tokenizer_fingerprint(self) -> str:
        """A hash of the vocabulary and chat template, stable across transformers releases."""
        return digest([self.tokenizer.get_vocab(), self.tokenizer.chat_template])

    @cached_property
    def tokenization(self) -> str:
        """A hash of everything that decides how a row becomes tokens."""
        rules = self.tokenizer.backend_tokenizer.to_str(), self.tokenizer.special_tokens_map
        return digest([*rules, self.tokenizer.chat_template, self.stop_ids, self.chat.options])

    def prompt_ids(self, row: Row) -> list[int]:
        # The template has written any BOS token already.
        text = self.chat.prompt(row) if row.messages else row.text
        ids: list[int] = self.tokenizer.encode(
            text, add_special_tokens=not row.messages, verbose=False
        )
        return ids

    def warn_of_slow_paths(self, devices: Sequence[torch.device]) -> None:
        if not is_hybrid(self.config) or all(device.type != "cuda" for device in devices):
            return
        if missing := [name for module, name in _RECURRENT_KERNELS.items() if not _loads(module)]:
            log.notice(
                f"The fast path is not available for the recurrent layers of {self.name}: "
                f"{' and '.join(missing)} cannot be imported\n"
                f"  install with: {install_command(['--no-build-isolation', *missing])}"
            )

    def require_generation(self) -> None:
        self._require(CACHES_RECURRENT_STATE, "cache", "5.17")

    def require_rollback(self) -> None:
        self._require(REWINDS_RECURRENT_STATE, "take rejected drafts out of", "5.27")

    def _require(self, supported: bool, action: str, version: str) -> None:
        if is_hybrid(self.config) and not supported:
            raise InputError(
                f"transformers {transformers.__version__} cannot {action} "
                f"the recurrent state of {self.name}",
                f"upgrade with: {install_command([f'transformers>={version}'])}",
            )

    def _check_tokenizer(self) -> None:
        size = len(self.tokenizer)
        if not self.tokenizer.is_fast or size <= len(self.tokenizer.added_tokens_decoder):
            raise InputError(
                f"{self.name} has no usable tokenizer", "put its tokenizer.json beside its weights"
            )
        if size > self.config.vocab_size:
            raise InputError(
                f"the tokenizer of {self.name} has {size} tokens, "
                f"but its embedding has {self.config.vocab_size} rows",
                "use the tokenizer that the model was trained with",
            )

    def _stop_ids(self) -> list[int]:
        ids = [self.tokenizer.eos_token_id, self.config.eos_token_id]
        try:
            ids.append(transformers.GenerationConfig.from_pretrained(self._source).eos_token_id)
        except OSError:
            log.notice(f"{self.name} has no generation config; its EOS token ends a response")
        flat = {token for entry in ids for token in (entry if isinstance(entry, list) else [entry])}
        return sorted(flat - {None})

    @contextmanager
    def _loading(self, part: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            reason = " ".join(str(error).split())
            raise InputError(
                f"cannot load the {part} of {self.name}: {reason}",
                "--target takes a model's folder or its Hugging Face name; "
                "a gated model needs HF_TOKEN",
            ) from error


def is_hybrid(config: Any) -> bool:
    return "linear_attention" in (getattr(config, "layer_types", None) or ())


@contextmanager
def without_recurrent_kernels() -> Iterator[None]:
    """Hide the CUDA kernels from a hybrid that is built in here, and the warning that they lack.

    Some releases of transformers call them whenever they are installed, even on a CPU.
    """
    hidden = [module for module in _RECURRENT_KERNELS if module not in sys.modules]
    verbosity = transformers.logging.get_verbosity()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    transformers.logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        for module in hidden:
            del sys.modules[module]


def _loads(module: str) -> bool:
    try:
        importlib.import_module(module)
    except (ImportError, OSError, RuntimeError):  # Also if built for another torch or CUDA.
        return False
    return True


def _refuse_unsupported(name: str, stored: Any) -> None:
    config = stored.get_text_config()
    if config.model_type not in _FAMILIES:
        reason = f"is a {stored.model_type} model"
    elif getattr(stored, "quantization_config", None):
        reason = "is quantized"
    elif (rope := config.rope_parameters.get("rope_type")) in ("dynamic", "longrope"):
        reason = f"uses {rope} RoPE, which makes a document depend on the others in its batch"
    elif config.num_hidden_layers < 2:
        reason = "has only one layer, and a drafter cannot read the last layer"
    else:
        return
    raise InputError(f"{name} {reason}", _SUPPORTED)
