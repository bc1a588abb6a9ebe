"""Data sets through `datasets`, from a folder laid out like one on the Hub, and never online."""

import json
import sys
import tracemalloc
from pathlib import Path

import huggingface_hub
import pyarrow.parquet
import pytest

from tests.trainer import tiny
from tests.trainer.data.test_rows import turns
from trainer.data.dataset import read_data
from trainer.data.hub import HubData
from trainer.utils.errors import InputError


def rows(config, split):
    return [{"question": f"{config} {split} {n}?", "answer": f"It is {n}."} for n in range(5)]


def write_data_set(folder, configs):
    card = ["---", "configs:"]
    for config in configs:
        (folder / config).mkdir(parents=True)
        card += [f"- config_name: {config}", "  data_files:"]
        for split in ("train", "test"):
            card += [f"  - split: {split}", f"    path: {config}/{split}-*"]
            table = pyarrow.Table.from_pylist(rows(config, split))
            pyarrow.parquet.write_table(table, folder / config / f"{split}-0.parquet")
    (folder / "README.md").write_text("\n".join([*card, "---", ""]))
    return folder


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    # Here, so that only the worker that runs these tests pays for the import.
    import datasets

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sums(tmp_path):
    return write_data_set(tmp_path / "sums", ["plain", "long"])


@pytest.mark.parametrize(
    ("suffix", "config", "split", "limit"),
    [
        (":plain", "plain", "train", None),
        (":long:test", "long", "test", None),
        (":long:test", "long", "test", 3),
    ],
)
def test_a_config_and_a_split_give_the_rows_of_their_files(
    sums, tmp_path, suffix, config, split, limit
):
    data = read_data(Path(f"{sums}{suffix}"), limit)
    as_file = read_data(tiny.write_rows(tmp_path / "d.jsonl", rows(config, split)), limit)
    assert (data.count, data.fingerprint) == (limit or 5, as_file.fingerprint)
    assert list(data)[1].where == f"{sums}/{config}/{split}-0.parquet (row 2)"
    # Converting them would take memory and disk space.
    assert not any((tmp_path / "cache").rglob("*.arrow"))


@pytest.mark.parametrize(
    ("split", "order"), [("test+train", ["test", "train"]), ("all", ["train", "test"])]
)
def test_splits_are_joined(sums, split, order):
    asked = [row.messages[0]["content"] for row in read_data(Path(f"sums:plain:{split}"))]
    assert asked == [row["question"] for name in order for row in rows("plain", name)]


def test_a_folder_named_like_a_format_is_a_folder(tmp_path):
    write_data_set(tmp_path / "parquet", ["plain", "long"])
    assert read_data(Path("parquet:plain")).count == 5


@pytest.mark.parametrize("limit", [None, 3])
def test_a_format_that_only_datasets_knows_is_read_by_it(tmp_path, limit):
    (tmp_path / "sums").mkdir()
    lines = [f"{row['question']},{row['answer']}\n" for row in rows("plain", "train")]
    (tmp_path / "sums" / "train.csv").write_text("".join(["question,answer\n", *lines]))
    data = read_data(Path("sums::train"), limit)
    as_file = read_data(tiny.write_rows(tmp_path / "d.jsonl", rows("plain", "train")), limit)
    assert (data.count, data.fingerprint) == (limit or 5, as_file.fingerprint)
    assert list(data)[1].where == "sums::train (row 2)"
    # A few rows are streamed, so that they do not cost the download of all.
    assert any((tmp_path / "cache").rglob("*.arrow")) == (limit is None)


def test_the_options_in_a_card_are_obeyed(tmp_path):
    card = write_data_set(tmp_path / "one", ["plain"]) / "README.md"
    only_one = "  filters: [[answer, ==, It is 3.]]\n  data_files:"
    card.write_text(card.read_text().replace("  data_files:", only_one))
    assert [row.messages[1]["content"] for row in read_data(card.parent)] == ["It is 3."]


def test_a_json_array_is_never_held_whole(sums, tmp_path):
    (tmp_path / "big").mkdir()
    (path := tmp_path / "big" / "train.json").write_text(json.dumps([{"text": "x" * 4000}] * 2000))
    read_data(Path("sums:plain"))  # So that the imports do not count.
    tracemalloc.start()
    try:
        assert read_data(Path("big::train")).count == 2000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_a_broken_line_is_named_and_can_be_skipped(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "train.jsonl").write_text('{"text": "a"}\n{"text": \n{"text": "b"}\n')
    with pytest.raises(InputError, match=r"train\.jsonl:2: not valid JSON"):
        read_data(Path("logs::train"))
    assert [row.text for row in read_data(Path("logs::train"), skip_bad=True)] == ["a", "b"]


def test_a_copy_of_a_data_set_with_one_config_needs_no_more_than_its_name(tmp_path):
    (write_data_set(tmp_path / "one", ["plain"]) / "dataset_infos.json").write_text("{}")
    data = read_data(tmp_path / "one")
    assert next(iter(data)).messages[0]["content"] == "plain train 0?"


def called(**arguments):
    calls = [{"type": "function", "function": {"name": "f", "arguments": arguments}}]
    return {"messages": [*turns("q"), {"role": "assistant", "content": "", "tool_calls": calls}]}


@pytest.mark.parametrize("name", ["logs::train", "saved::train", "saved/train.parquet"])
def test_turns_and_tool_calls_of_unlike_shapes_come_through_as_they_are(tmp_path, name):
    import datasets

    (tmp_path / "logs").mkdir()
    logged = [{"messages": turns("q", "a")}, called(x=1), called(y="z")]
    tiny.write_rows(tmp_path / "logs" / "train.jsonl", logged)
    datasets.load_dataset("logs", split="train").to_parquet("saved/train.parquet")
    assert [row.to_json() for row in read_data(Path(name))] == logged


def test_a_run_of_0_2_0_still_sees_the_json_in_parquet_as_text(tmp_path):
    turn = pyarrow.struct({"role": pyarrow.string(), "content": pyarrow.json_()})
    said = [{"role": "user", "content": '"q"'}, {"role": "assistant", "content": "no JSON"}]
    column = pyarrow.array([said]).cast(pyarrow.list_(turn))
    pyarrow.parquet.write_table(pyarrow.table({"messages": column}), tmp_path / "d.parquet")
    data = read_data(tmp_path / "d.parquet")
    assert [row.to_json() for row in data] == [{"messages": turns("q", "no JSON")}]
    assert [row.to_json() for row in data.as_legacy] == [{"messages": said}]


@pytest.mark.parametrize("text", ["42", "true", "null", '{"a": 0}', "[1]"])
def test_a_text_that_is_valid_json_stays_text(tmp_path, text):
    import datasets

    said = turns("q", text)
    turn = {"role": datasets.Value("string"), "content": datasets.Json()}
    features = datasets.Features(messages=datasets.List(turn))
    datasets.Dataset.from_list([{"messages": said}], features).to_parquet("d.parquet")
    assert [row.to_json() for row in read_data(Path("d.parquet"))] == [{"messages": said}]


@pytest.mark.parametrize("name", ["one", "one::train", "both", "both::train"])
def test_what_save_to_disk_wrote_is_read(name):
    import datasets

    splits = {name: datasets.Dataset.from_list(rows("plain", name)) for name in ("test", "train")}
    splits["train"].save_to_disk("one", num_shards=2)
    datasets.DatasetDict(splits).save_to_disk("both")
    asked = [row.messages[0]["content"] for row in read_data(Path(name))]
    assert asked == [row["question"] for row in rows("plain", "train")]
    with pytest.raises(InputError, match="has no configs or splits"):
        read_data(Path("one::test"))


@pytest.mark.parametrize(("promised", "warns"), [(5, False), (10, True), (3, True)])
def test_a_missing_or_stale_shard_is_noticed_by_the_cards_count(tmp_path, capsys, promised, warns):
    card = write_data_set(tmp_path / "one", ["plain"]) / "README.md"
    splits = [{"name": "train", "num_examples": promised}]
    info = json.dumps({"config_name": "plain", "splits": splits})
    card.write_text(card.read_text().replace("configs:", f"dataset_info: {info}\nconfigs:"))
    assert read_data(card.parent).count == 5
    said = capsys.readouterr().err
    assert (f"has 5 rows, but its card says {promised}" in said) == warns
    assert f"1 file of {card.parent}: train-0.parquet" in said


def test_a_data_set_is_prepared_and_trained_on(job, sums, tmp_path, capsys):
    assert job.run(data="sums:plain", held_out_data="sums:plain:test", steps=1) == 0
    assert "held-out data: 5 rows" in capsys.readouterr().err
    settings = {"target": job.settings["target"], "max_new_tokens": 2, "target_devices": "cpu"}
    assert tiny.command("prepare", **settings, data="sums:long", output="out.jsonl") == 0
    assert len(tiny.read_jsonl(tmp_path / "out.jsonl")) == 5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("sums", "Config name is missing.*'plain', 'long'"),
        ("sums:plian", "'plian' not found.*'plain', 'long'"),
        ("sums:plain:dev", "no split 'dev', only train, test"),
        ("example/sums", "example/sums is no file or folder in .*, and cannot load the data set"),
    ],
)
def test_a_wrong_name_is_explained(sums, name, message):
    with pytest.raises(InputError, match=f"{message}.*\n.*NAME:CONFIG:SPLIT"):
        read_data(Path(name))


def test_a_missing_package_gets_the_pip_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"no file or folder.*\n.* -m pip install datasets"):
        read_data(Path("example/sums"))


@pytest.mark.parametrize(
    "name", ["prompts", "dta/rows.jsonl", "sums/typo", "a/b/c", "/no/such", "../rows", "typo:main"]
)
def test_a_mistyped_path_is_not_taken_for_a_data_set(sums, name):
    with pytest.raises(InputError, match=f"cannot read {name}: No such file"):
        read_data(Path(name))


def test_names_on_the_hub_are_told_from_files(tmp_path):
    assert HubData.named_by(Path("example/sums-1.5")) == HubData("example/sums-1.5", None, "train")
    (tmp_path / "example").mkdir()
    assert HubData.named_by(Path("example/sums::test")) == HubData("example/sums", None, "test")
    assert read_data(tiny.write_rows(Path("example/at:12:30"), tiny.PAIRS)).count == 9
