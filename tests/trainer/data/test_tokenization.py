import dataclasses
import itertools

import pytest

from tests.trainer import tiny
from tests.trainer.data.test_rows import turns
from trainer.checkpoint.hf_format import load_drafter
from trainer.data.chat import Chat
from trainer.data.rows import parse_row
from trainer.data.tokenization import Tally, Tokenizer
from trainer.utils.errors import InputError


def marked(*records, template=tiny.CHATML, limit=200, thinking=None, window=None):
    """Each document as text, with its supervised stretches in brackets."""
    words = tiny.tokenizer(template)
    rows = [parse_row(record, f"d:{n}") for n, record in enumerate(records, 1)]
    texts, tally, chat = [], Tally(), Chat(words, [2], thinking)
    for document in Tokenizer(words, chat, limit, mask_token_id=3, window=window).documents(
        rows, tally
    ):
        pairs = zip(document.ids.tolist(), document.supervised.tolist(), strict=True)
        text = ""
        for supervised, run in itertools.groupby(pairs, key=lambda pair: pair[1]):
            piece = words.decode([token for token, _ in run])
            text += f"[{piece}]" if supervised else piece
        texts.append(
            text.replace("<|im_start|>", "<").replace("<|im_end|>", ">").replace("\n", "|")
        )
    tally.announce("data", limit)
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


def test_tools_and_the_thinking_switch_reach_the_template():
    template = "{{ tools[0].name if tools }}{{ '!' if enable_thinking is false }}" + tiny.CHATML
    row = {"messages": turns("q", "a"), "tools": '[{"name": "add"}]'}
    assert marked(row, template=template, thinking=False) == ["add!<user|q>|<assistant|[a>]"]
    assert marked({"messages": turns("q", "a")}, template=template) == ["<user|q>|<assistant|[a>]"]


def test_reasoning_and_tool_calls_are_supervised_as_they_are_served():
    template = tiny.CHATML.replace(
        "{{ m.content }}",
        "{% if m.role == 'assistant' %}({{ m.reasoning_content }}){% endif %}"
        "{{ m.content }}{{ m.tool_calls | join }}",
    ).replace("assistant\n", "assistant\n{{ '()' if enable_thinking is false }}")
    row = {"messages": turns("q", "a")}
    row["messages"][1] |= {"reasoning_content": "hm", "tool_calls": ["+call"]}
    assert marked(row, row | {"finish_reason": "length"}, template=template) == [
        "<user|q>|<assistant|[(hm)a+call>]",
        "<user|q>|<assistant|[(hm)a+call]",
    ]
    assert marked(row, template=template, thinking=False) == ["<user|q>|<assistant|()[a+call>]"]


def test_rows_that_this_target_cannot_use_are_skipped_on_request(job, tmp_path, capsys):
    target = tiny.make_target(tmp_path / "t")
    refusing = "{{ raise_exception('rude') if messages[0].content == 'No!' }}"
    (target / "chat_template.jinja").write_text(refusing + tiny.CHATML)
    rows = [{"prompt": "Yes?"}, {"prompt": "No!"}, {"text": "a<|reserved|>"}, *tiny.PAIRS]
    job.settings |= {"target": target, "data": tiny.write_rows(tmp_path / "d.jsonl", rows)}
    assert job.run(steps=1, max_new_tokens=4) == 2
    err = capsys.readouterr().err
    assert "d.jsonl:2: the target's chat template refuses this row: rude" in err
    assert "the target answers" not in err
    assert job.run(steps=1, max_new_tokens=4, bad_rows="skip") == 0
    assert f"data: dropped 2 bad rows, first {tmp_path}/d.jsonl:2: " in capsys.readouterr().err


def test_cut_and_dropped_rows_are_counted_with_a_notice(capsys):
    long_prompt = {"prompt": "q" * 30, "response": "a"}
    assert marked({"text": "ab"}, {"text": "x" * 26}, long_prompt, {"text": ""}, limit=25) == [
        "[ab]",
        f"[{'x' * 25}]",
    ]
    assert capsys.readouterr().err.splitlines() == [
        "data: cut 1 row to 25 tokens, first d:2",
        "data: dropped 2 rows without two consecutive supervised tokens in the first 25, first d:3",
        "data: 2 rows, 27 tokens, 27 supervised",
    ]


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        ({"text": "a<|reserved|>"}, tiny.CHATML, "d:1: this row holds the mask token"),
        (tiny.PAIRS[0], None, "d:1: .* no chat template"),
        (tiny.PAIRS[0], "{{ raise_exception('roles!') }}", "d:1: .* refuses this row: roles!"),
    ],
)
def test_rows_that_cannot_be_trained_on_are_refused(record, template, message):
    with pytest.raises(InputError, match=message):
        marked(record, template=template)


@pytest.mark.parametrize(
    ("prompt", "response", "window", "expected"),
    [
        # The prompt gets the room that the response leaves, and at least half, or a window.
        (30, 3, 8, ["<" + "q" * 22 + ">|<assistant|[aaa>]"]),
        (30, 50, 8, ["<" + "q" * 6 + ">|<assistant|[" + "a" * 20 + "]"]),
        (30, 50, 30, ["<" + "q" * 16 + ">|<assistant|[" + "a" * 10 + "]"]),
        (30, 50, 38, ["<" + "q" * 24 + ">|<assistant|[aa]"]),
        (30, 50, 39, []),
        (30, 50, None, []),
        # A prompt that leaves room for an anchor stays whole, and so its taps are exact.
        (19, 50, 8, ["<user|" + "q" * 19 + ">|<assistant|[aa]"]),
    ],
)
def test_a_window_lets_a_long_prompt_be_trained_on_its_end(prompt, response, window, expected):
    row = {"prompt": "q" * prompt, "response": "a" * response}
    assert marked(row, limit=40, window=window) == expected


def test_only_a_drafter_whose_every_layer_has_a_window_gets_cut_prompts(job, tmp_path, capsys):
    rows = [{"prompt": "q" * 200, "response": "The end."}, *tiny.PAIRS[:2]]
    job.settings |= {"data": tiny.write_rows(tmp_path / "d.jsonl", rows), "steps": 1}
    job.settings["token_cache"] = tmp_path / "shared"
    assert job.run() == 0
    assert "data: dropped 1 row" in capsys.readouterr().err
    assert job.run(sliding_window=16, output=tmp_path / "windowed") == 0
    assert (
        "data: 1 of those kept only the end of a long prompt\ndata: 3 rows"
        in capsys.readouterr().err
    )
    config = load_drafter(tmp_path / "windowed").config
    assert dataclasses.replace(config, sliding_layers=(0,)).common_window is None
