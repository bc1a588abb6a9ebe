import itertools

import pytest

from trainer.data.dataset import read_data
from trainer.data.rows import parse_row
from trainer.utils.errors import InputError


def turns(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": content} for content in contents]


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ('{"text": "a"', "not valid JSON"),
        ('"a"', "not a JSON object"),
        ('{"txt": "a"}', "no messages, prompt or text among the keys ['txt']"),
        ('{"prompt": 5}', "prompt must be a string, not 5"),
        ('{"prompt": "a", "Respones": "b"}', "unknown key 'respones'; did you mean 'response'?"),
        ('{"prompt": "a", "response": "b", "answer": "c"}', "both response and answer are set"),
        ('{"text": "\\ud83d"}', "the row holds half of a \\u surrogate pair"),
        ('{"messages": []}', "messages must be a list"),
        ('{"messages": [{"role": "cat", "content": "a"}]}', "turn 1 needs a role"),
        ('{"messages": [{"role": "user", "content": [{"image": "a"}]}]}', "turn 1 holds a part"),
        ('{"prompt": "a", "tools": "search"}', "tools must be a list"),
        ('{"messages": [{"role": "user"}]}', "the content of turn 1 must be a string"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "the first turn is"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, line, fault):
    (path := tmp_path / "d.jsonl").write_text(f'{{"text": "fine"}}\n\n{line}\n')
    with pytest.raises(InputError) as caught:
        read_data(path)
    assert f"{path}:3: {fault}" in str(caught.value)


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "q\n\nx"}, {"from": "GPT", "value": "a"}]},
        {"conversations": turns("q\n\nx", "a"), "system": "", "id": 7},
        {"Messages": turns([{"type": "text", "text": "q\n\nx"}], "a")},
        {"Question": "q\n\nx", "ANSWER": "a"},
        {"prompt": "q\n\nx", "completion": "a"},
        {"prompt": turns("q\n\nx"), "completion": turns("", "a")[1:]},
        {"instruction": "q", "input": "x", "output": "a", "text": "the three as one text"},
        {"instruction": "q\n\nx", "input": "", "output": "a"},
    ],
)
def test_every_shape_gives_the_same_row(record):
    assert parse_row(record, "d:1").to_json() == {"messages": turns("q\n\nx", "a")}
