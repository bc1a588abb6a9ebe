import gzip
import itertools
import json

import pytest

from tests.trainer import tiny
from trainer.chat import Chat
from trainer.documents import tokenize
from trainer.errors import InputError
from trainer.rows import parse_row, read_rows

TEXT = '{"prompt": "café\u2028?", "response": "oui"}\n\n  \n{"text": "two"}\n'


def turns(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": content} for content in contents]


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(e) for e in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        TEXT.encode("utf-32"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace('{"text', '\ufeff{"text').rstrip().encode(),
    ],
    ids=range(9),
)
def test_encodings_and_line_endings_read_alike(tmp_path, content):
    (path := tmp_path / "d.jsonl").write_bytes(content)
    assert [(row.where, row.to_json()) for row in read_rows(path)] == [
        (f"{path}:1", {"messages": turns("café\u2028?", "oui")}),
        (f"{path}:4", {"text": "two"}),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n{"text": "café"}'.encode("cp1252"), "d.jsonl:2: this line is not UTF-8"),
        (gzip.compress(b"{}", mtime=0), "is a gzip file"),
        (b'[{"text": "a"}]', "holds a JSON array"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"\n\n", "holds no rows"),
        (TEXT.encode("utf-16")[:-1], "damaged text"),
        (b"x\n" * 13, "13 bad rows(.|\n)*d.jsonl:10: .*\n  and 3 more"),
    ],
    ids=range(7),
)
def test_an_unreadable_file_is_explained(tmp_path, content, message):
    (path := tmp_path / "d.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_rows(path)


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ('{"text": "a"', "not valid JSON"),
        ('"a"', "not a JSON object"),
        ('{"txt": "a"}', "no messages, prompt or text among the keys ['txt']"),
        ('{"prompt": 5}', "prompt must be a string, not 5"),
        ('{"prompt": "a", "Respones": "b"}', "unknown key 'Respones'; did you mean 'response'?"),
        ('{"prompt": "a", "response": "b", "answer": "c"}', "both response and answer are set"),
        ('{"text": "\\ud83d"}', "text holds half of a \\u surrogate pair"),
        ('{"messages": []}', "messages must be a list"),
        ('{"messages": [{"role": "gpt", "content": "a"}]}', "turn 1 needs a role"),
        ('{"messages": [{"role": "user"}]}', "the content of turn 1 must be a string"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "the first turn is"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, line, fault):
    (path := tmp_path / "d.jsonl").write_text(f'{{"text": "fine"}}\n\n{line}\n')
    with pytest.raises(InputError) as caught:
        read_rows(path)
    assert f"{path}:3: {fault}" in str(caught.value)


def marked(*records, template=tiny.CHATML, limit=200):
    """Each document as text, with its supervised stretches in brackets."""
    words = tiny.tokenizer(template)
    rows = [parse_row(json.dumps(record), f"d:{n}") for n, record in enumerate(records, 1)]
    texts = []
    for document in tokenize(rows, words, Chat(words, [2]), limit=limit, mask_token_id=3):
        pairs = zip(document.ids.tolist(), document.supervised.tolist(), strict=True)
        text = ""
        for supervised, run in itertools.groupby(pairs, key=lambda pair: pair[1]):
            piece = words.decode([token for token, _ in run])
            text += f"[{piece}]" if supervised else piece
        texts.append(
            text.replace("<|im_start|>", "<").replace("<|im_end|>", ">").replace("\n", "|")
        )
    return texts


def test_responses_and_their_end_of_turn_are_supervised():
    assert marked(
        {"messages": turns("q1", "né", "q2", "a2")},
        {"system": "s", "question": "q", "answer": "a", "text": None},
        {"prompt": "q", "completion": "cut sho", "finish_reason": "length"},
        {"text": "plain"},
    ) == [
        "<user|q1>|<assistant|[né>]|<user|q2>|<assistant|[a2>]",
        "<system|s>|<user|q>|<assistant|[a>]",
        "<user|q>|<assistant|[cut sho]",
        "[plain]",
    ]


def test_a_template_that_rewrites_earlier_turns_gives_each_its_served_context():
    template = tiny.CHATML.replace(
        "m.content", "m.content if loop.last else m.content.split('</t>')[-1]"
    )
    assert marked({"messages": turns("q1", "hm</t>a1", "q2", "so</t>a2")}, template=template) == [
        "<user|q1>|<assistant|[hm</t>a1>]",
        "<user|q1>|<assistant|a1>|<user|q2>|<assistant|[so</t>a2>]",
    ]


def test_a_prompt_that_opens_a_tag_is_kept():
    template = tiny.CHATML.replace("assistant\n", "assistant\n(t)")
    assert marked({"messages": turns("q", "a")}, template=template) == [
        "<user|q>|<assistant|(t)[a>]"
    ]


def test_cut_and_dropped_rows_are_counted_aloud(capsys):
    long_prompt = {"prompt": "q" * 30, "response": "a"}
    assert marked({"text": "ab"}, {"text": "x" * 26}, long_prompt, {"text": ""}, limit=25) == [
        "[ab]",
        f"[{'x' * 25}]",
    ]
    assert capsys.readouterr().err.splitlines() == [
        "data: cut 1 row to 25 tokens, first d:2",
        "data: dropped 2 rows with no two supervised tokens in a row within the first 25, "
        "first d:3",
        "data: 2 rows, 27 tokens, 27 supervised",
    ]


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        ({"text": "a<|reserved|>"}, tiny.CHATML, "d:1: this row holds the mask token"),
        ({"text": "a"}, tiny.CHATML, "nothing to train on"),
        (tiny.PAIRS[0], None, "d:1: .* no chat template"),
        (tiny.PAIRS[0], "{{ raise_exception('roles!') }}", "d:1: .* refuses this: roles!"),
    ],
)
def test_rows_that_cannot_be_trained_on_are_refused(record, template, message):
    with pytest.raises(InputError, match=message):
        marked(record, template=template)
