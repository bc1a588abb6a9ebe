"""What must hold for any input. The examples are the same in every run."""

import hashlib
import io
import json
import tempfile
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from dflashctl.agent.common.errors import CheckFailed, UsageError
from dflashctl.agent.common.protocol import Channel
from dflashctl.agent.logs.analyzer import Health
from dflashctl.agent.logs.diagnosis import diagnose
from dflashctl.agent.logs.reader import pieces_of
from dflashctl.config.load import HostConfig, load_host
from dflashctl.config.settings import Settings
from dflashctl.project import bundle
from dflashctl.project.cache import Memo
from dflashctl.project.pull_folder import Target
from dflashctl.project.selection import select

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
texts = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0$"), max_size=20)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
names = st.text("ab.-~ \n'\"$(*[é\\", min_size=1, max_size=4).filter(lambda n: n not in (".", ".."))
sizes = st.lists(st.integers(1, 200), min_size=1, max_size=5)


def load(data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "hosts.yaml").write_bytes(data)
        return load_host(Path(folder, "hosts.yaml"), "lab")


def in_pieces(data, lengths):
    stream, lengths = io.BytesIO(data), cycle(lengths)
    return lambda most=1 << 30: stream.read(min(most, next(lengths)))


@seeded
@given(texts, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["\n", "\r\n"]))
def test_a_value_reads_as_written_however_the_file_is_saved(value, encoding, line_end):
    quoted = yaml.safe_dump(value, default_style='"', width=9999, allow_unicode=True)
    text = f"\nhosts:\n\n  lab:\n    env:\n      V: {quoted}"
    assert load(text.replace("\n", line_end).encode(encoding)).settings.env == {"V": value}


@seeded
@given(st.sampled_from([*Settings.model_fields, "groups", "default", "hosts"]), values)
def test_any_value_of_any_key_loads_or_gets_an_error_with_its_line(key, value):
    try:
        said = load(
            json.dumps({"hosts": {"lab": {}}, key: value}, ensure_ascii=False).encode()
        ).name
    except UsageError as error:
        said = error.message
    assert said == "lab" or "hosts.yaml" in said


@seeded
@given(st.lists(values | st.binary(max_size=50) | st.just(b"ab" * 9000), max_size=5), sizes)
def test_frames_arrive_whole_under_any_chunking(messages, lengths):
    sent = []
    for message in messages:
        Channel(None, sent.append).send(message)
    channel = Channel(in_pieces(b"".join(sent), lengths), None)
    assert [channel.receive() for _ in messages] == messages
    with pytest.raises(EOFError):
        channel.receive()


@seeded
@given(values, st.data())
def test_a_frame_that_is_cut_or_damaged_is_never_another_message(message, data):
    sent = []
    Channel(None, sent.append).send(message)
    at = data.draw(st.integers(1, len(sent[0]) - 1))
    with pytest.raises(EOFError):
        Channel(io.BytesIO(sent[0][:at]).read, None).receive()
    damaged = sent[0][:at] + bytes([sent[0][at] ^ 0x55]) + sent[0][at + 1 :]
    with suppress(EOFError):
        assert Channel(io.BytesIO(damaged).read, None).receive() == message


LOG_PARTS = [
    "step=3/9 loss=1.5\n",
    "step=4/9 loss=1.25\r\n",
    "\x1b[31mé☃ noise\x1b[0m\n",
    " 50%|#####     | 5/10 [00:01<00:01,  5.0it/s]\r",
    'Exception in thread d-1:\nTraceback (most recent call last):\n  File "a.py", line 1, in f\n'
    "    f()\nRuntimeError: CUDA out of memory.\n",
    "OSError: [Errno 28] No space left on device\n",
    "\n",
]


@seeded
@given(st.lists(st.sampled_from(LOG_PARTS), max_size=8), sizes)
def test_a_log_reads_the_same_under_any_chunking(parts, lengths):
    def read(chunks):
        health, pieces = Health(), list(pieces_of(chunks))
        for piece in pieces:
            health.feed(piece)
        progress = health.pace.progress
        return "".join(pieces), health.lines, progress["step"], progress["loss"], diagnose(health)

    data = "".join(parts).encode()
    assert read(iter(in_pieces(data, lengths), b"")) == read([data])


@seeded
@given(st.dictionaries(st.tuples(names, names), st.binary(max_size=30), min_size=1, max_size=5))
def test_a_bundle_holds_each_selected_file_whatever_its_name(tree):
    with tempfile.TemporaryDirectory() as folder:
        root, contents = Path(folder), {"/".join(parts): data for parts, data in tree.items()}
        for path, data in contents.items():
            (root / path).parent.mkdir(exist_ok=True)
            (root / path).write_bytes(data)
        paths = list(select(HostConfig("lab", root, Settings())).files)
        assert paths == sorted(contents)
        files = {path: {"sha256": hashlib.sha256(contents[path]).hexdigest()} for path in paths}
        channel = Channel(io.BytesIO(b"".join(bundle.frames(root, files, paths))).read, None)
        assert b"".join(channel.receive_stream()) == b"".join(map(contents.get, paths))


@seeded
@given(st.lists(names | st.sampled_from(["..", ".", "", "out"]), min_size=1, max_size=3))
def test_no_name_from_a_host_leads_out_of_the_folder_of_a_pull(parts):
    with tempfile.TemporaryDirectory() as top:
        folder = Path(top, "a/b/c/target")
        folder.mkdir(parents=True)
        (folder / "out").symlink_to(top)
        output = {"path": "/".join(parts), "size": 0, "modified": 0, "executable": False}
        target = Target(folder, Memo(top), "")
        try:
            target.open(output, 0)[0].close()
            target.place(output)
        except CheckFailed:
            expected = []
        else:
            expected = [folder / output["path"]]
        assert [path for path in Path(top).rglob("*") if path.is_file()] == expected
