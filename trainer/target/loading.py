"""Loading the frozen Hugging Face model, and refusing one that would train incorrectly."""

import copy
import hashlib
import importlib
import json
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors import SafetensorError

from trainer.data.chat import Chat
from trainer.data.rows import Row
from trainer.target import quantized
from trainer.target.family import context_length, freeze, is_hybrid, plain_attention
from trainer.target.kv_cache import CACHES_RECURRENT_STATE, REWINDS_RECURRENT_STATE
from trainer.target.probe import Unsuitable, probe
from trainer.target.random_model import build
from trainer.utils import log
from trainer.utils.errors import InputError, install_command, one_line
from trainer.utils.files import digest

# Every other family is probed first. The hybrids' CUDA kernels could not run the probe on a CPU.
_PROVEN = ("llama", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_OTHER_TARGET = (
    "use another target, such as a Llama, Qwen, Mistral, Phi-3, Gemma 3 or gpt-oss model"
)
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
        self._stored: Any = stored
        self.family: str = stored.model_type
        self.quantization = quantized.expand_on_loading(name, stored)
        # Qwen3.5 and Gemma 3 come with a vision tower, which text does not pass through.
        self.config: Any = stored.get_text_config()
        self._rescales_logits = self._check_family()
        self.context = context_length(self.config)
        self.limits_context: bool = self.context < self.config.max_position_embeddings
        if self.limits_context:
            log.notice(
                f"{name} changes its RoPE past {self.context} tokens, so documents end there; "
                "serve it with a context of at most that length"
            )
        with self._loading("tokenizer"):
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                self._source, trust_remote_code=False
            )
        self._check_tokenizer()
        self.stop_ids = self._stop_ids()
        self.chat = Chat(self.tokenizer, self.stop_ids, thinking)

    @cached_property
    def model(self) -> Any:
        """The text model, on the CPU: its layers are `model.layers`, and its head `lm_head`."""
        origin = f", expanded from {self.quantization}" if self.quantization else ""
        log.notice(f"loading {self.name} in {str(self.dtype).removeprefix('torch.')}{origin}")
        loader: Any = transformers.AutoModelForCausalLM
        if type(self._stored) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            loader = transformers.AutoModelForImageTextToText
        # Only then, since the loader itself takes the text model out of some wrappers' configs.
        expanding = {"config": copy.deepcopy(self._stored)} if self.quantization else {}
        with self._loading("weights"):
            loaded: Any = loader.from_pretrained(
                self._source,
                **expanding,
                dtype=self.dtype,
                attn_implementation=plain_attention(self.config),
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
        if self.quantization:
            quantized.require_expanded(self.name, model, report["unexpected_keys"])
        if self.quantization or hasattr(model.model, "language_model"):
            model = self._plain_text_model(model)
        return freeze(model)

    def _plain_text_model(self, loaded: Any) -> Any:
        """Put the tensors in a model that has no vision tower and no quantizer's hooks."""
        model = build(self.config, self.dtype, "meta")
        parts = {"model": loaded.get_decoder(), "lm_head": loaded.get_output_embeddings()}
        source = torch.nn.ModuleDict(parts)
        for path, module in model.named_modules():
            for name, blank in module._parameters.items():
                if blank is not None:
                    module._parameters[name] = weight = source.get_parameter(f"{path}.{name}")
                    weight.data = weight.data.to(blank.dtype)
            for name in module._buffers:
                module._buffers[name] = source.get_buffer(f"{path}.{name}")
        return model

    @cached_property
    def fingerprint(self) -> str:
        """A hash of samples of the weights, which does not depend on name, path or dtype."""
        hashed = hashlib.sha256()
        for name, weight in sorted(self.model.named_parameters()):
            # How experts are stacked differs between releases of transformers.
            if ".experts." not in name:
                sample = weight.flatten()[:: weight.numel() // 1024 | 1]
                if self.quantization and weight.ndim > 1:
                    # How an expanded weight is rounded depends on the dtype and on the release.
                    sample = sample > 0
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

    def require_sampling(self, temperature: float) -> None:
        if temperature and self._rescales_logits:
            raise InputError(
                f"{self.name} scales or caps the logits of its head, which sampling here does not",
                "use --temperature 0, or have a server sample with `prepare --endpoint`",
            )

    def _require(self, supported: bool, action: str, version: str) -> None:
        if is_hybrid(self.config) and not supported:
            raise InputError(
                f"transformers {transformers.__version__} cannot {action} "
                f"the recurrent state of {self.name}",
                f"upgrade with: {install_command([f'transformers>={version}'])}",
            )

    def _check_family(self) -> bool:
        """Refuse a model that cannot be a target. Returns whether it rescales its logits."""
        try:
            rescales = self.config.model_type not in _PROVEN and probe(self.config)
        except Unsuitable as reason:
            raise InputError(
                f"{self.name} is a {self._stored.model_type} model, which cannot be a target on "
                f"transformers {transformers.__version__}: {reason}",
                _OTHER_TARGET,
            ) from reason
        if self.config.num_hidden_layers < 2:
            raise InputError(
                f"{self.name} has only one layer, and a drafter cannot read the last layer",
                _OTHER_TARGET,
            )
        return rescales

    def _check_tokenizer(self) -> None:
        size = len(self.tokenizer)
        if not self.tokenizer.is_fast or size <= len(self.tokenizer.added_tokens_decoder):
            raise InputError(
                f"{self.name} has no usable tokenizer", "put its tokenizer.json beside its weights"
            )
        if size > self.config.vocab_size:
            self._forget_unused_tokens()
        if len(self.tokenizer) > self.config.vocab_size:
            raise InputError(
                f"the tokenizer of {self.name} has {size} tokens, "
                f"but its embedding has {self.config.vocab_size} rows",
                "use the tokenizer that the model was trained with",
            )

    def _forget_unused_tokens(self) -> None:
        """A small Gemma 3 has no embedding for its tokenizer's image token. Read that as text."""
        rules = json.loads(self.tokenizer.backend_tokenizer.to_str())
        roles = [getattr(self.tokenizer, f"{role}_token") for role in ("bos", "eos", "pad", "unk")]
        needed = f"{self.tokenizer.chat_template} {roles}"
        rules["added_tokens"] = [
            token
            for token in rules["added_tokens"]
            if token["id"] < self.config.vocab_size or token["content"] in needed
        ]
        self.tokenizer._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(rules))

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
            raise InputError(
                f"cannot load the {part} of {self.name}: {one_line(error)}",
                "--target takes a model's folder or its Hugging Face name; "
                "a gated model needs HF_TOKEN",
            ) from error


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
