"""Code that was written against release 0.2.0 still runs, and is told the new names."""

import importlib
import inspect
import pickle
import pkgutil
import re
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.trainer import tiny
from trainer.moved import MOVED

RELEASED = Path(__file__).with_name("names-0.2.0.txt").read_text().splitlines()[1:]
MODULES = sorted({line.partition(":")[0] for line in RELEASED})


@pytest.fixture
def old_names():
    """Allows them for one test. An old module warns only at its first import, so it is dropped."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught
    for name in MOVED[""]:
        sys.modules.pop(f"trainer.{name}", None)
        vars(sys.modules["trainer"]).pop(name, None)


def python(program, *options, cwd=tiny.ROOT):
    command = [sys.executable, "-E", *options, "-c", program]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def has_attribute(owner, name):
    """Also one that only instances have."""
    if inspect.ismodule(owner):
        return hasattr(owner, name)
    renamed = MOVED.get(f"{owner.__module__.removeprefix('trainer.')}:{owner.__name__}", {})
    if name in renamed:
        return name in vars(owner) and has_attribute(owner, renamed[name])
    declared = name in getattr(owner, "__dataclass_fields__", ())
    return (
        hasattr(owner, name) or declared or re.search(rf"self\.{name}\b", inspect.getsource(owner))
    )


def check_parameters(function, released):
    """Each old call binds as before, by position and by keyword."""
    now = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    now = [p for p in now if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    before = [part for part in released.split(", ") if part not in ("", "*")]
    positional = released.partition("*")[0].count(",") + ("*" not in released)
    assert len(now) >= len(before)
    assert all(added.default is not added.empty for added in now[len(before) :])
    for index, (old, parameter) in enumerate(zip(before, now, strict=False)):
        assert index >= positional or parameter.kind != parameter.KEYWORD_ONLY
        assert not old.endswith("=") or parameter.default is not parameter.empty
        if (keyword := old.removesuffix("=")) != parameter.name:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                with pytest.raises(DeprecationWarning, match=f"use {parameter.name}$"):
                    function(**{keyword: None})


@pytest.mark.parametrize("module", MODULES)
def test_every_released_name_and_parameter_is_there(module, old_names):
    for line in (line for line in RELEASED if line.startswith(f"{module}:")):
        path, parameters = re.fullmatch(r".*:([\w.]+)(?:\((.*)\))?", line).groups()
        owner, (*classes, name) = importlib.import_module(module), path.split(".")
        for part in classes:
            owner = getattr(owner, part)
        assert has_attribute(owner, name), line
        if parameters is not None:
            check_parameters(getattr(owner, name), parameters)


def test_the_table_has_only_released_names_and_owners_that_exist():
    words = set(re.findall(r"\w+", " ".join(RELEASED)))
    for owner, renamed in MOVED.items():
        assert pkgutil.resolve_name(f"trainer.{owner}".removesuffix("."))
        assert set(renamed) <= words


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("from trainer import crew", "crew.Crew"),
        ("import trainer.crew", "trainer.crew.Crew"),
        ("from trainer.crew import Crew", "Crew"),
        ("from trainer.crew import *", "Crew"),
    ],
)
def test_each_form_of_import_works_and_warns_at_the_users_line(statement, name):
    done = python(f"{statement}\nprint({name})")
    assert done.stdout == "<class 'trainer.utils.threads.ThreadGroup'>\n"
    assert done.stderr.startswith(
        "<string>:1: DeprecationWarning: trainer: trainer.crew is deprecated; "
        "use trainer.utils.threads\n"
    )
    assert "Crew is deprecated; use trainer.utils.threads.ThreadGroup" in done.stderr


def test_a_module_that_became_a_package_loads_its_old_names_only_on_use():
    done = python(
        "import sys, trainer.target, trainer.checkpoint\n"
        "from trainer.data import read_data, rows\n"
        "print(read_data.__module__, 'torch' in sys.modules)"
    )
    assert done.stdout == "trainer.data.dataset False\n"
    assert done.stderr.count("DeprecationWarning") == 1


def test_files_that_an_older_copy_left_behind_are_never_imported(tmp_path):
    shutil.copytree(tiny.ROOT / "trainer", tmp_path / "trainer")
    for name in ("crew", "data"):
        (tmp_path / f"trainer/{name}.py").write_text("raise SystemExit('stale')")
    done = python("import trainer.crew, trainer.data; print(trainer.crew.__file__)", cwd=tmp_path)
    assert done.stdout.endswith(f"{tmp_path.name}/trainer/utils/threads.py\n")


def test_a_training_step_under_the_old_names(llama, old_names):
    from trainer.batches import Shape
    from trainer.place import Place
    from trainer.plan import Plan
    from trainer.ranks import Ranks
    from trainer.taps import Taps
    from trainer.vocabulary import Vocabulary

    from trainer.loss import Weighting, accumulate

    target, drafter = tiny.target_and_drafter(llama)
    batch = tiny.batch_of(tiny.documents())
    taps = Taps(target.model, drafter.config.target_layer_ids, tiny.CPU)(batch)
    inputs = {"batch": batch, "taps": taps, "weighting": Weighting()}
    head = Vocabulary.of(target.model)
    assert accumulate(drafter, vocabulary=head, **inputs) == accumulate(drafter, head, **inputs)

    plan = Plan([tiny.CPU], [tiny.CPU], torch.float32, Shape(40, 40, 8), 4, Weighting())
    shared = replace(plan, place=Place(1, 2))
    assert (shared.place.rank, shared.own_batches, shared.shares_a_card) == (1, 2, False)
    assert Ranks(place=Place()).table([3.0], "testing") == [[3.0]]
    assert target.wording == target.tokenizer_fingerprint
    assert {warning.filename for warning in old_names if "use all_gather" in str(warning)} == {
        __file__
    }


def test_an_old_module_is_an_attribute_of_the_package():
    """In 0.2.0, importing one module made those that it imports attributes too."""
    done = python("import trainer.cli; print(trainer.errors.InputError.exit_code)")
    assert (done.stdout, "use trainer.utils.errors" in done.stderr) == ("2\n", True)


@pytest.mark.parametrize("module", ["train", "log", "loss"])
def test_running_a_module_still_does_nothing(module):
    assert python(f"import runpy; runpy.run_module('trainer.{module}')").stdout == ""


def test_the_package_imports_from_a_zip(tmp_path):
    archive = shutil.make_archive(tmp_path / "code", "zip", tiny.ROOT, "trainer")
    program = (
        f"import sys; sys.path.insert(0, {archive!r})\n"
        "import trainer.cli, trainer.place; print(trainer.place.Place().size, trainer.__file__)"
    )
    assert python(program, cwd=tmp_path).stdout == f"1 {archive}/trainer/__init__.py\n"


def test_patching_an_old_name_reaches_the_trainers_own_calls(job, old_names):
    from trainer.checkpoint import storage
    from trainer.utils.threads import ThreadGroup

    prune, threads = storage.prune, ThreadGroup()
    with mock.patch("trainer.checkpoint.prune") as patched:
        assert job.run(steps=1) == 0
    assert (patched.call_count, storage.prune) == (1, prune)
    with mock.patch.object(threads, "dismiss", return_value="patched"):
        assert threads.stop() == "patched"
    assert threads.stop() is None


def test_a_pickle_with_old_names_loads(old_names):
    from trainer.config.settings import Settings
    from trainer.training.plan import Plan

    plan = Plan.of(Settings(target_devices=("cpu",)))
    stored = pickle.dumps(plan, protocol=0)
    for new, old in {
        b"trainer.training.plan": b"trainer.plan",
        b"trainer.config.rank_env\nRankEnv": b"trainer.place\nPlace",
        b"Vrank_env": b"Vplace",
    }.items():
        assert new in stored
        stored = stored.replace(new, old)
    assert pickle.loads(stored) == plan


def test_a_module_with_old_names_can_be_sent_to_a_worker():
    """cloudpickle sends the modules that a function uses, but knows only the plain module type."""
    module = importlib.import_module("trainer.utils.log")
    assert pickle.loads(pickle.dumps(module)) is module


def test_an_old_name_fails_every_other_test():
    with pytest.raises(DeprecationWarning, match="Pace is deprecated"):
        importlib.import_module("trainer.utils.log").Pace  # noqa: B018
