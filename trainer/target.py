"""The frozen Hugging Face model: loading it, refusing it, and tapping its hidden states."""

import copy
import hashlib
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn

from trainer import log
from trainer.chat import Chat
from trainer.devices import copy_to
from trainer.errors import InputError
from trainer.loss import Vocabulary

_FAMILIES = ("llama", "qwen3", "qwen3_moe")
_SUPPORTED = "use an unquantized Llama or Qwen3 model"
_RECURRENT = ("linear", "mamba", "conv", "recurrent", "hybrid")


class Target:
    """The config and the tokenizer load at once, so settings are checked before the weights."""

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        self.name, self._dtype = name, dtype
        self._source = str(Path(name).expanduser()) if name.startswith("~") else name
        with self._loading("config"):
            self.config: Any = transformers.AutoConfig.from_pretrained(
                self._source, trust_remote_code=False
            )
        _refuse_unsupported(name, self.config)
        with self._loading("tokenizer"):
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                self._source, trust_remote_code=False
            )
        self._check_tokenizer()
        self.stop_ids = self._stop_ids()
        self.chat = Chat(self.tokenizer, self.stop_ids)

    @cached_property
    def model(self) -> Any:
        log.notice(f"loading {self.name} in {str(self._dtype).removeprefix('torch.')}")
        with self._loading("weights"):
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                self._source,
                dtype=self._dtype,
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
        """A hash of samples of the weights: the same under another name, path or dtype."""
        hashed = hashlib.sha256()
        for name, weight in sorted(self.model.named_parameters()):
            # How experts are stacked differs between releases of transformers.
            if ".experts." not in name:
                sample = weight.flatten()[:: weight.numel() // 1024 | 1]
                hashed.update(repr(sample.bfloat16().view(torch.int16).tolist()).encode())
        return hashed.hexdigest()[:16]

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(
            self.model.get_input_embeddings().weight, self.model.get_output_embeddings().weight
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


def _refuse_unsupported(name: str, config: Any) -> None:
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    if any(word in kind for kind in kinds for word in _RECURRENT):
        reason = "is a hybrid model, whose recurrent layers would leak between packed documents"
    elif config.model_type not in _FAMILIES:
        reason = f"is a {config.model_type} model, not one of {', '.join(_FAMILIES)}"
    elif getattr(config, "quantization_config", None):
        reason = "is quantized"
    elif (rope := config.rope_parameters.get("rope_type")) in ("dynamic", "longrope"):
        reason = f"uses {rope} RoPE, which makes a document depend on the others in its batch"
    elif config.num_hidden_layers < 2:
        reason = "has one layer, and the last layer cannot be tapped"
    else:
        return
    raise InputError(f"{name} {reason}", _SUPPORTED)


class Taps:
    """The target's layers up to the last tap, on one device. Threads may share one."""

    def __init__(self, target: Target, layer_ids: Sequence[int], device: torch.device) -> None:
        trunk = copy.copy(target.model.model)
        trunk._modules = {**trunk._modules, "layers": trunk.layers[: max(layer_ids) + 1]}
        self._trunk = copy_to(trunk, device, share=True)
        self._device = device
        self._thread = threading.local()
        for layer_id in layer_ids:
            self._trunk.layers[layer_id].register_forward_hook(self._keep)

    def _keep(self, _layer: nn.Module, _inputs: Any, output: Tensor) -> None:
        self._thread.outputs.append(output[0])

    @torch.no_grad()
    def __call__(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Packed ids and positions, each [S] -> the tapped layers' outputs, [S, K*H]."""
        self._thread.outputs = []
        # Restarting positions keep documents apart only with no cache and no attention mask.
        self._trunk(
            input_ids=ids[None].to(self._device),
            position_ids=positions[None].to(self._device),
            use_cache=False,
        )
        outputs, self._thread.outputs = self._thread.outputs, []
        return torch.cat(outputs, dim=-1)
