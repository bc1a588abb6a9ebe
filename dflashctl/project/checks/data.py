"""Checks of files that are not code: broken YAML and JSON, secrets, and model weights."""

import json
import re

import yaml

from dflashctl.project.checks.faults import Fault, fault, line_at

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_MAX_DEPTH = 200
_TEMPLATE = re.compile(rb"(?<!\$)\{[{%]")
_COMMENT = re.compile(rb"^\s*(?://|/\*)", re.MULTILINE)
_WEIGHTS = (".bin", ".ckpt", ".gguf", ".h5", ".onnx", ".pt", ".pth", ".safetensors")
_MIN_WEIGHTS_BYTES = 100_000
_SECRET_NAMES = (".netrc", ".git-credentials", ".pypirc", "kaggle.json")
# Each starts with literal text, which makes the search quick.
_SECRETS = {
    "a private key": rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?:\s|\\n)+[A-Za-z0-9+/]{20}",
    "a Hugging Face token": rb"hf_(?=[a-z0-9]*[A-Z])[A-Za-z0-9]{34}\b",
    "a GitHub token": rb"gh[pousr]_[A-Za-z0-9]{36}\b",
    "an AWS key": rb"AKIA(?![A-Z0-9]*EXAMPLE)[A-Z0-9]{16}\b",
    "an API key": rb"sk-(?:ant|proj)-[\w-]{40}",
    "a Slack token": rb"xox[abp]-\d{8}[\w-]{20}",
    "a W&B key": rb"WANDB_API_KEY\W{1,6}[0-9a-f]{40}\b",
}


def check_yaml(path: str, source: bytes) -> Fault | None:
    """Check only the syntax of a YAML file, without resolving tags or aliases."""
    if not path.lower().endswith((".yaml", ".yml")) or _TEMPLATE.search(source):
        return None
    try:
        depth = 0
        for event in yaml.parse(source, _LOADER):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_DEPTH:  # the parser's time grows with the square of it
                break
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line, column = (mark.line + 1, mark.column + 1) if mark else (1, None)
        return fault("yaml", path, f"broken YAML: {error.problem}", _utf8(source), line, column)
    except yaml.YAMLError as error:
        return fault("yaml", path, f"broken YAML: {str(error).splitlines()[0]}")
    return None


def check_json(path: str, source: bytes) -> Fault | None:
    """Check a JSON file. JSON Lines and JSON with comments share the suffix, and pass."""
    if not path.lower().endswith(".json") or _COMMENT.search(source):
        return None
    try:
        json.loads(source, parse_int=len)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" or error.colno > 1:
            message = f"broken JSON: {error.msg}"
            return fault("json", path, message, _utf8(source), error.lineno, error.colno)
    except UnicodeDecodeError:
        return fault("json", path, "broken JSON: it is not UTF-8")
    except RecursionError:
        pass
    return None


def check_secret(path: str, source: bytes) -> Fault | None:
    """Warn of a file that seems to hold a secret, without quoting it."""
    advice = "keep it out of the release, and pass it in `env` as ${NAME}"
    if path.rpartition("/")[2] in _SECRET_NAMES:
        return fault("secret", path, f"a file of this name holds passwords: {advice}")
    for what, pattern in _SECRETS.items():
        if found := re.search(pattern, source):
            message = f"this looks like {what}: {advice}"
            return fault("secret", path, message, line=line_at(source, found.start()))
    return None


def check_weights(path: str, size: int) -> Fault | None:
    if size < _MIN_WEIGHTS_BYTES or not path.lower().endswith(_WEIGHTS):
        return None
    message = "it looks like weights: add it to `exclude` and use `links`, or name it in `files`"
    return fault("weights", path, message)


def _utf8(source: bytes) -> bytes:
    return source.decode(json.detect_encoding(source), "replace").encode()
