import bz2
import gzip
import io
import json
import lzma
import os
import tracemalloc
import zipfile

import pyarrow.parquet
import pytest

from tests.trainer.data.test_rows import turns
from trainer.data import readers
from trainer.data.dataset import read_data
from trainer.utils.errors import InputError
from trainer.utils.files import digest

TEXT = '{"prompt": "café\u2028?", "response": "oui"}\n\n  \n{"text": "two"}\n'


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(e) for e in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        *(TEXT.encode(e) for e in ("utf-32", "utf-32-le", "utf-32-be")),
        *(f"\ufeff{TEXT}".encode(e) for e in ("utf-16-be", "utf-32-be")),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace('{"text', '\ufeff{"text').rstrip().encode(),
    ],
    ids=range(13),
)
def test_encodings_and_line_endings_read_alike(tmp_path, content):
    (path := tmp_path / "d.jsonl").write_bytes(content)
    assert [(row.where, row.to_json()) for row in read_data(path)] == [
        (f"{path}:1", {"messages": turns("café\u2028?", "oui")}),
        (f"{path}:4", {"text": "two"}),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n{"text": "café"}'.encode("cp1252"), "d.jsonl:2: this line is not UTF-8"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-12], "is a damaged gzip file"),
        ('{"text": "日本"}'.encode("shift_jis"), "d.jsonl:1: this line is not UTF-8"),
        (b"PAR1 and no more", "is damaged Parquet"),
        (b'[{"text": "a"},\n{"text": "b"},\n', "d.jsonl:3: .* the file ends inside its JSON array"),
        (b'[{"text": "a"},\n{"text":\n b}]', "d.jsonl:3: not valid JSON: Expecting value"),
        (b'[{"text": "a"},\n{"text": "\xe9"}]', "d.jsonl:2: this line is not UTF-8"),
        (b'[{"text": "a"}, {"text": 1}]', r"d.jsonl:1 \(row 2\): text must be a string"),
        (b"[" * 100_000, "nests too deeply"),
        (gzip.compress(b'{"text": "' + b"a" * 2**25, 1, mtime=0), "d.jsonl:1: .* is longer than"),
        (gzip.compress(b'[{"text": "' + b"a" * 2**26, 1, mtime=0), "d.jsonl:1: .* is longer than"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"\n\n", "holds no rows"),
        (TEXT.encode("utf-16")[:-1], "damaged text"),
        (b"x\n" * 13, "13 bad rows(.|\n)*d.jsonl:10: .*\n  and 3 more"),
    ],
    ids=range(15),
)
def test_an_unreadable_file_is_explained(tmp_path, content, message):
    (path := tmp_path / "d.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_data(path)


MIXED = [{"messages": turns("né" * n, "a]}")} if n % 3 else {"text": "[{"} for n in range(40)]


def as_parquet(rows):
    sink = io.BytesIO()
    table = pyarrow.Table.from_pylist([{"messages": None, "text": None} | row for row in rows])
    pyarrow.parquet.write_table(table, sink, row_group_size=7)
    return sink.getvalue()


FORMATS = {
    "jsonl": lambda rows: "\n".join(map(json.dumps, rows)).encode(),
    "array": lambda rows: json.dumps(rows).encode(),
    "indented": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False).encode("utf-16"),
    "objects": lambda rows: "\r\n".join(json.dumps(r, indent=1) for r in rows).encode("utf-8-sig"),
    "parquet": as_parquet,
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_same_rows(tmp_path, monkeypatch, form, pack):
    monkeypatch.setattr(readers, "_CHUNK", 23)
    (path := tmp_path / "any-name").write_bytes(pack(FORMATS[form](MIXED)))
    data = read_data(path)
    assert [row.to_json() for row in data] == MIXED
    assert data.fingerprint == digest([digest(row) for row in MIXED])


def test_a_folder_is_read_shard_by_shard(tmp_path, capsys):
    (tmp_path / "b.parquet").write_bytes(as_parquet(MIXED[10:]))
    (tmp_path / "a.JSONL.gz").write_bytes(gzip.compress(FORMATS["jsonl"](MIXED[:10])))
    (tmp_path / "README.md").write_text("not data")
    rows = list(read_data(tmp_path))
    assert [row.to_json() for row in rows] == MIXED
    assert rows[11].where == f"{tmp_path}/b.parquet (row 2)"
    assert f"2 files of {tmp_path}: a.JSONL.gz, b.parquet" in capsys.readouterr().err


@pytest.mark.parametrize("content", [b"", bytes(100)], ids=["empty", "zeros"])
def test_a_parquet_shard_that_was_never_filled_is_not_passed_over(tmp_path, content):
    (tmp_path / "a.parquet").write_bytes(as_parquet(MIXED))
    (tmp_path / "b.parquet").write_bytes(content)
    with pytest.raises(InputError, match=r"b\.parquet is damaged Parquet"):
        read_data(tmp_path, skip_bad=True)


def test_a_date_that_python_cannot_hold_is_explained(tmp_path):
    table = pyarrow.table({"text": ["a"], "at": pyarrow.array([2**62], pyarrow.timestamp("us"))})
    pyarrow.parquet.write_table(table, tmp_path / "d.parquet")
    with pytest.raises(InputError, match="a value that Python cannot read"):
        read_data(tmp_path / "d.parquet")


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="is a pipe"):
        read_data(tmp_path / "pipe")


def as_zip(content):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        archive.writestr("d.jsonl", content)
    return sink.getvalue()


def as_arrow(new_writer):
    table = pyarrow.Table.from_pylist([{"text": "a"}])
    with new_writer(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("zip", as_zip(TEXT)),
        ("zstd", pyarrow.compress(TEXT.encode(), "zstd", asbytes=True)),
        ("xz", lzma.compress(TEXT.encode())),
        ("bzip2", bz2.compress(TEXT.encode(), 1)),
        ("Arrow", as_arrow(pyarrow.ipc.new_file)),
        ("Arrow", as_arrow(pyarrow.ipc.new_stream)),
    ],
    ids=range(6),
)
def test_an_archive_is_refused_with_the_way_out_and_never_skipped(tmp_path, kind, content):
    (path := tmp_path / "d.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=f"unpack or convert .*{kind}"):
        read_data(path, skip_bad=True)


# What `json.dump` writes, and strict parsers refuse or change.
LOOSE = [float("nan"), float("inf"), float("-inf"), 10**30, 0.1]


@pytest.mark.parametrize("form", ["jsonl", "array", "indented", "objects"])
def test_numbers_that_python_writes_are_read_back_exactly(tmp_path, monkeypatch, form):
    monkeypatch.setattr(readers, "_CHUNK", 7)
    rows = [{"messages": [{"role": "user", "content": "a", "weight": x}]} for x in LOOSE]
    (path := tmp_path / "d.json").write_bytes(FORMATS[form](rows))
    assert repr([row.to_json() for row in read_data(path)]) == repr(rows)


@pytest.mark.parametrize(
    "text",
    [
        '[\n{"text": "a"},\n{"text": "b"},\n]',
        '[{"text": "a"}\n{"text": "b"}]',
        '[{"text": "a"}]\n[{"text": "b"}]\n',
        '{\n"text": "a"\n}{\n"text": "b"\n}',
        '[{"text": "a", "note": "\\udc00"}, {"text": "half \\ud83d"}, {"text": "b"}]',
    ],
    ids=["last comma", "no comma", "two arrays", "joined objects", "broken escapes"],
)
def test_json_as_scripts_leave_it_is_read(tmp_path, text):
    (path := tmp_path / "d.json").write_text(text)
    assert [row.text for row in read_data(path, skip_bad=True)] == ["a", "b"]


def test_an_array_on_one_line_is_never_held_whole(tmp_path):
    (path := tmp_path / "d.json").write_text(json.dumps([{"text": "x" * 4000}] * 2000))
    tracemalloc.start()
    try:
        assert read_data(path).count == 2000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 10
