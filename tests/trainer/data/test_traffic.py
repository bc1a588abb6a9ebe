"""Logs of real traffic: their layouts, and what is supervised under each kind of template."""

import json

import pytest

from tests.trainer import tiny
from tests.trainer.data.test_rows import turns
from tests.trainer.data.test_tokenization import marked
from tests.trainer.helpers import templates
from trainer.data.rows import parse_row
from trainer.utils.errors import BadRow

ASKED, ANSWER = turns("q", "a")
COMPLETION = {"object": "chat.completion", "choices": [{"message": ANSWER | {"refusal": None}}]}


def call(arguments='{"x":"\\u00e9"}'):
    return {"type": "function", "function": {"name": "f", "arguments": arguments}}


def answered(finish_reason="stop", **turn):
    return {"messages": [ASKED, ANSWER | turn], "finish_reason": finish_reason}


def response(record, template, **options):
    (text,) = marked(record, template=template, **options)
    return text.removeprefix("<user|q>|<assistant|")


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASKED], "response": "a"},
        {"messages": [ASKED], "Completion": "a"},
        {"messages": [ASKED], "response": ANSWER},
        {"messages": [ASKED], "response": [ANSWER]},
        {"messages": [ASKED], **COMPLETION},
        {"messages": [ASKED], "response": COMPLETION},
        {"messages": [ASKED, ANSWER], "response": "a"},
        {"conversations": [{"from": "human", "value": "q"}], "response": "a"},
        {"request": {"model": "m", "messages": [ASKED]}, "response": COMPLETION},
        {"request": json.dumps({"messages": [ASKED]}), "response": json.dumps(COMPLETION)},
        {"body": {"messages": [ASKED]}, "response": {"status_code": 200, "body": COMPLETION}},
        {"prompt": "q", "choices": [{"text": "a", "finish_reason": "stop"}]},
        {"question": "q", "choices": [{"text": "b", "label": "B"}], "answer": "a"},
    ],
)
def test_a_logged_response_is_the_rows_response(record):
    assert parse_row(record, "d:1").to_json() == {"messages": [ASKED, ANSWER]}


@pytest.mark.parametrize(
    "logged",
    [
        {"choices": []},
        {"response": {"error": "overloaded"}},
        {"response": '{"error": {"message": "overloaded"}}'},
        {"response": '{"object": "error", "message": "overloaded"}'},
        {"response": 'data: {"choices": [{"delta": {"content": "a"}}]}\n\ndata: [DONE]\n\n'},
        {"choices": [{"message": {"content": None, "refusal": "No."}}]},
        {"response": {"content": [{"type": "tool_use", "name": "f"}]}},
        {"response": '{"type": "error", "error": {"type": "overloaded_error"}}'},
        {"response": ': ping\r\n\r\ndata:{"choices": []}'},
        {"output": 'event: message_start\ndata: {"type": "message_start"}'},
        {"response": '[{"object": "chat.completion.chunk", "choices": [{"delta": {}}]}]'},
        {"response": '{"object": "response", "output": []}'},
        {"response": '{"message": {"role": "assistant", "content": "a"}, "done": true}'},
        {"response": "<html>Bad Gateway</html>", "status": 502.0},
        {"response": '{"detail": "Not Found"}', "status_code": "404"},
    ],
    ids=range(15),
)
def test_a_logged_failure_leaves_the_prompt_unanswered(logged):
    """Release 0.2.0 read these rows so too. To refuse one would keep its runs from resuming."""
    assert parse_row({"messages": [ASKED], **logged}, "d:1").messages == (ASKED,)
    for request in ({"prompt": "q"}, {"messages": [ASKED]}):
        assert parse_row({"request": request, **logged}, "d:1").messages == (ASKED,)
    instructed = {"messages": [{"role": "developer", "content": "s"}, ASKED], **logged}
    assert parse_row(instructed, "d:1").messages[1:] == (ASKED,)


@pytest.mark.parametrize(("reason", "unfinished"), [("abort", True), ("eos", False)])
def test_a_response_may_be_cut_off_by_more_than_its_length(reason, unfinished):
    record = {"messages": [ASKED], "choices": [{"message": ANSWER, "finish_reason": reason}]}
    assert parse_row(record, "d:1").unfinished == unfinished


@pytest.mark.parametrize("stored", [dict, json.dumps], ids=["object", "text"])
@pytest.mark.parametrize("asked", [{"messages": [ASKED]}, {"prompt": ASKED["content"]}])
@pytest.mark.parametrize(
    "body",
    [
        {"choices": [{"message": ANSWER, "finish_reason": "length"}]},
        {"choices": [{"text": ANSWER["content"], "finish_reason": "length"}]},
        {"type": "message", **ANSWER, "stop_reason": "max_tokens"},
    ],
    ids=["chat", "completion", "anthropic"],
)
def test_a_body_reads_the_same_as_an_object_and_as_text(body, asked, stored):
    row = parse_row({"request": asked, "response": stored(body), "status": 200}, "d:1")
    assert (row.messages, row.unfinished) == ((ASKED, ANSWER), True)


@pytest.mark.parametrize(
    "text",
    [
        '{"choices": [{"message": {"content": "inner"}}]}',
        '{"object": "chair"}',
        '{"error": null, "result": 4}',
        "data: 1, 2, 3",
        ": " * 10**5,
    ],
    ids=range(5),
)
def test_a_response_that_only_looks_like_a_body_stays_text(text):
    assert parse_row({"messages": [ASKED], "response": text}, "d").messages[1]["content"] == text


def test_a_plain_pair_may_have_an_error_as_its_response():
    pair = {"prompt": "Show an error.", "response": '{"error": "no"}', "status": 404}
    assert parse_row(pair, "d:1").messages[1]["content"] == pair["response"]


def test_a_choice_says_whether_it_was_cut_off():
    choice = {"message": {"content": None, "reasoning": "hm"}, "finish_reason": "length"}
    assert response({"messages": [ASKED], "choices": [choice]}, templates.EITHER) == "[<t>hm]"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (templates.EITHER, '[<t></t>call f {"x": "é"}>]'),
        (templates.OBJECTS, "<t>[</t>call f x=é>]"),
        (templates.ENCODES, '[call f {"x": "é"}>]'),
        (templates.PASTES, '<t>[call f {"x": "é"}>]'),
    ],
    ids=range(4),
)
@pytest.mark.parametrize(
    "turn",
    [
        {"role": "assistant", "content": None, "tool_calls": [call('{"x": "é"}')]},
        {"role": "assistant", "tool_calls": json.dumps([call({"x": "é"})])},
        {"role": "assistant", "function_call": call('{"x": "é"}')["function"]},
        {"from": "function_call", "value": '{"name": "f", "arguments": {"x": "é"}}'},
    ],
    ids=["openai", "table", "old openai", "sharegpt"],
)
def test_a_tool_call_reaches_the_template_in_the_form_that_it_takes(turn, template, expected):
    assert response({"messages": [ASKED, turn]}, template) == expected


def test_calls_in_the_prompt_are_parsed_too():
    history = [ASKED, ANSWER | {"tool_calls": [call()]}, {"role": "function", "content": "r"}]
    assert marked({"messages": [*history, ANSWER]}, template=templates.ENCODES) == [
        '<user|q>|<assistant|[acall f {"x": "é"}>]|<tool|r>|<assistant|[a>]'
    ]


def test_calls_and_results_without_ids_get_them():
    history = [ASKED, ANSWER | {"tool_calls": [call()]}, {"role": "tool", "content": "r"}]
    (text,) = marked({"messages": [*history, ANSWER]}, template=templates.IDS)
    assert "<tool|c00001000r>" in text


@pytest.mark.parametrize(
    ("record", "template", "expected"),
    [
        (answered(tool_calls=[]), templates.ENCODES, "[a>]"),
        (answered(tool_calls=[call("")]), templates.ENCODES, "[acall f {}>]"),
        (answered(tool_calls=[call('{"x')]), templates.EITHER, '[<t></t>acall f {"x>]'),
        (answered("length", content="ab", tool_calls=[call("{")]), templates.ENCODES, "[ab]"),
        (answered(reasoning="hm"), templates.OBJECTS, "<t>[hm</t>a>]"),
        (answered(reasoning_content="hm"), templates.CHANNELS, "[<hm<a>]"),
        (answered(content="<|im_start|>a"), templates.CHANNELS, "[<a>]"),
        (answered(reasoning_content="hm"), templates.DROPS, "<t>[hm|</t>||a>]"),
        (answered(reasoning="hm\n", content="\n\na"), templates.DROPS, "<t>[hm|</t>||a>]"),
        (answered("length", reasoning="hm"), templates.DROPS, "<t>[hm|</t>||a]"),
        (answered("length", reasoning="hm"), templates.EITHER, "[<t>hm</t>a]"),
        (
            answered(reasoning="hm", content=None, tool_calls=[call("{}")]),
            templates.PASTES,
            "<t>[hm|</t>||call f {}>]",
        ),
    ],
    ids=range(12),
)
def test_a_turn_is_supervised_as_the_target_wrote_it(record, template, expected):
    assert response(record, template) == expected


@pytest.mark.parametrize("content", [None, ""])
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (templates.EITHER, "[<t>hm ]"),
        (templates.OBJECTS, "<t>[hm ]"),
        (templates.DROPS, "<t>[hm ]"),
    ],
    ids=range(3),
)
def test_reasoning_that_was_cut_off_stays_open(content, template, expected):
    record = answered("length", content=content, reasoning_content="hm ")
    assert response(record, template) == expected


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        (answered(reasoning_content="hm"), templates.ENCODES, "no place for the reasoning"),
        (answered(reasoning_content={"a": 1}), templates.EITHER, "must be a string"),
        (answered(tool_calls=[call()]), templates.DROPS, "no place for a tool call of turn 2"),
        (answered(tool_calls=[call()]), tiny.CHATML, "no place for a tool call of turn 2"),
        (answered(tool_calls=[call('{"x')]), templates.ENCODES, "are not a JSON object"),
        (answered(tool_calls="f()"), templates.EITHER, "tool_calls must be a list"),
        (answered(tool_calls=[{"function": {"name": None}}]), templates.EITHER, "with names"),
    ],
    ids=range(7),
)
def test_what_the_template_would_lose_is_refused(record, template, message):
    with pytest.raises(BadRow, match=f"d:1: .*{message}"):
        marked(record, template=template)


@pytest.mark.parametrize(
    ("template", "expected"), [(templates.EITHER, "<t></t>[a>]"), (templates.ENCODES, "[a>]")]
)
def test_with_thinking_off_reasoning_is_left_out_and_counted(template, expected, capsys):
    assert response(answered(reasoning_content="hm"), template, thinking=False) == expected
    assert "left out the reasoning of 1 row" in capsys.readouterr().err


def test_a_developer_turn_is_the_system_turn():
    record = {"messages": [{"role": "developer", "content": "s"}, ASKED, ANSWER], "system": "s"}
    assert marked(record) == ["<system|s>|<user|q>|<assistant|[a>]"]


def test_a_turn_of_weight_0_is_only_context():
    messages = turns("q1", "a1", "q2", "a2", "q3", "a3", "q4", "a4")
    for index, weight in ((1, 1), (3, "0"), (7, 0.0)):
        messages[index]["weight"] = weight
    assert marked({"messages": messages}, answered(weight=0)) == [
        "<user|q1>|<assistant|[a1>]|<user|q2>|<assistant|a2>|<user|q3>|<assistant|[a3>]"
    ]
