"""The bundled trainer and its recipes, as files to copy. They are never imported."""

from pathlib import Path
from typing import NamedTuple

import yaml

from dflashctl.agent.common.errors import UsageError

_PACKAGE = Path(__file__).parents[1]
_IGNORE = "trainer/.gitignore"  # keeps a project's own rules from ignoring trainer/data/
_PROMPTS = "examples/prompts.jsonl"


class BundledTrainer(NamedTuple):
    files: dict[str, bytes]
    recipe: str
    requirements: bytes
    missing_data: str | None  # the recipe's data file, if the user still has to prepare it


def bundled_trainer(recipe: str) -> BundledTrainer:
    source = _source()
    known = sorted(path.stem for path in (source / "examples").glob("*.yaml"))
    name = recipe.removeprefix("examples/").removesuffix(".yaml")
    if name not in known:
        raise UsageError(f"there is no recipe {recipe!r}", f"pick one of {', '.join(known)}")
    recipe = f"examples/{name}.yaml"
    code = sorted(path.relative_to(source).as_posix() for path in source.glob("trainer/**/*.py"))
    files = {path: (source / path).read_bytes() for path in (*code, _IGNORE, recipe, _PROMPTS)}
    data = yaml.safe_load(files[recipe])["data"]
    requirements = Path(__file__).with_name("trainer-requirements.txt").read_bytes()
    return BundledTrainer(files, recipe, requirements, None if data in files else data)


def _source() -> Path:
    """Return the folder to copy from. A wheel has its own copy, as `trainer` may be another's."""
    for folder in (_PACKAGE / "bundled", _PACKAGE.parent):
        if (folder / _PROMPTS).is_file():
            return folder
    raise UsageError("this installation lacks the bundled trainer", "reinstall dflashctl")
