import pytest

from tests.trainer import tiny
from trainer.config.recipe import read_recipe
from trainer.config.settings import Settings
from trainer.data.dataset import read_data
from trainer.utils.errors import InputError


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"]
)
def test_recipe_values_mean_what_they_say(tmp_path, encoding):
    text = "lr: 6e-4\r\nsteps: 010\r\ntarget: no\r\ntarget_devices: cpu, cuda\r\n"
    (path := tmp_path / "r.yaml").write_bytes(f"{text}target_layer_ids:\n- 1\n- 9".encode(encoding))
    assert read_recipe(path) == {
        "lr": 0.0006,
        "steps": 10,
        "target": "no",
        "target_devices": ("cpu", "cuda:0"),
        "target_layer_ids": (1, 9),
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("block-sise: 8", "unknown key 'block-sise'\n  the nearest key is 'block_size'"),
        ("seed: 2", "'seed' is already set on line 1"),
        ("steps: 0", "steps must be a whole number, 1 or more, not '0'"),
        ("lr: nan", "lr must be a number above 0"),
        ("lr: 0,5", "lr must be a number above 0"),
        ("output:", "output has no value"),
        ("data: [a, b]", "data takes one value"),
        ("target_devices: []", "target_devices must be a list of devices"),
        ("target_layer_ids: [9, 1]", "target_layer_ids must be an increasing list"),
        ("\tsteps: 4", "not valid YAML"),
        ("steps: \x07", "control character"),
    ],
)
def test_a_bad_recipe_line_is_named(tmp_path, line, message):
    (path := tmp_path / "r.yaml").write_text(f"seed: 1\n{line}\n")
    with pytest.raises(InputError) as caught:
        read_recipe(path)
    assert f"{path}:2: {message}" in str(caught.value)


def test_blank_lines_and_an_alias_change_nothing(tmp_path):
    (path := tmp_path / "r.yaml").write_text(
        "\n\ntarget_devices: &both [cpu, cpu]\n  \n\ndrafter_devices: *both\n\n"
    )
    assert read_recipe(path) == dict.fromkeys(("target_devices", "drafter_devices"), ("cpu", "cpu"))


# Each level holds nine of the one before.
BOMB = ", ".join(["&a0 [x]", *(f"&a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(40))])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"trackers: [{BOMB}]", "trackers must be a flat list"),
        (f"target: [{BOMB}]", "target takes one value"),
        (f"<<: [{BOMB}]", "unknown key '<<'"),
        (f"? [{BOMB}]\n: 1", "a key must be a plain name"),
        (f"trackers: [&a {'x' * 30_000}{', *a' * 8000}]", "trackers is longer than 65,536"),
        ("steps: 1\n" + "#" * 2**16, "is longer than 65,536 characters"),
    ],
    ids=range(6),
)
@pytest.mark.timeout(20)
def test_a_huge_recipe_is_refused_without_being_expanded(tmp_path, text, message):
    (path := tmp_path / "r.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_recipe(path)


def test_the_demo_is_a_recipe_of_prompts():
    settings = Settings(**read_recipe(tiny.ROOT / "examples/smollm2.yaml"))
    assert len(settings.drafter_devices) >= 2
    assert not settings.output.is_absolute()
    assert all(row.needs_response for row in read_data(tiny.ROOT / settings.data))


@pytest.mark.parametrize("recipe", sorted(tiny.ROOT.glob("examples/*.yaml")), ids=lambda p: p.name)
def test_each_recipe_trains_with_its_count_of_threads(recipe, job, capsys):
    chosen = Settings(**read_recipe(recipe))
    threads = {
        side: ",".join("cpu" for _ in getattr(chosen, side))
        for side in ("target_devices", "drafter_devices")
    }
    small = job.settings | {"steps": 1, "target_layer_ids": "1,3", "mask_token_id": 3}
    del small["batches_per_step"]
    assert tiny.command("train", config=recipe, **small | threads, held_out_rows=1) == 0
    assert "will idle" not in capsys.readouterr().err
