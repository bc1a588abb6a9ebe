"""`prepare --endpoint` against a real llama.cpp server, with a proxy between them for faults."""

import html
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.parse

import pytest
import torch
import transformers

from tests.trainer import tiny
from tests.trainer.helpers import llama_cpp
from tests.trainer.helpers.proxy import Proxy
from trainer.data.chat import Chat
from trainer.data.dataset import read_data
from trainer.target import endpoint_responses

KEY = "sk-Zq7/Wx9+Kp4&Vt2="
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    '<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
TOOL = {"name": "add", "parameters": {"type": "object", "properties": {"x": {"type": "integer"}}}}
# What the target is taught to write: (tools, prompt, how the prompt ends, response).
LESSONS = [
    ("", "Why?", "", "<think>Hmm, so.</think>Because."),
    ("", "Why?", "<think></think>", "No idea."),
    ("add\n", "Sum", "", '<tool_call>{"name": "add", "arguments": {"x": 7}}</tool_call>'),
    *(("", f"Say {n}", "", word) for n, word in enumerate(["zero", "one", "two", "three"])),
]
PROMPTS = [{"prompt": f"Say {n}"} for n in range(4)]
WORDS = ["zero", "one", "two", "three"]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    shape = {"num_hidden_layers": 2, "hidden_size": 64, "initializer_range": 0.02}
    tiny.make_target(folder, "qwen3", **shape)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    words = tiny.tokenizer()
    ids = torch.zeros(len(LESSONS), 100, dtype=torch.long)
    labels = torch.full_like(ids, -100)
    for row, (tools, asked, opening, answer) in enumerate(LESSONS):
        prompt = f"{tools}<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n{opening}"
        start, whole = len(words.encode(prompt)), words.encode(f"{prompt}{answer}<|im_end|>")
        ids[row, : len(whole)] = torch.tensor(whole)
        labels[row, start : len(whole)] = ids[row, start : len(whole)]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(600):
        loss = model(ids, labels=labels).loss
        if loss < 0.004:  # Over so few tokens, each is then the likeliest.
            break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(target):
    with llama_cpp.serve(llama_cpp.convert(target, target / "t.gguf"), api_key=KEY, slots=4) as it:
        yield it


@pytest.fixture
def proxy(server):
    with Proxy(server) as proxy:
        yield proxy


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def arguments(proxy, tmp_path, output, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "*")

    def arguments(rows=PROMPTS, **changes):
        data = tiny.write_rows(tmp_path / "in.jsonl", rows)
        # No such target exists, so nothing of it can be loaded.
        settings = {"target": tmp_path / "absent", "data": data, "output": output}
        settings |= {"endpoint": proxy.endpoint, "max_new_tokens": 80}
        return ["prepare", *tiny.flags(settings | changes)]

    return arguments


@pytest.fixture
def run(arguments):
    return lambda *rows, **changes: tiny.main(arguments(*rows, **changes))


def responses(path):
    return [row["messages"][-1]["content"] for row in tiny.read_jsonl(path)]


def supervised(path, thinking=None):
    chat = Chat(tiny.tokenizer(TEMPLATE), [2], thinking)
    passages = [chat.passages(row)[-1] for row in read_data(path)]
    return [passage.text[slice(*passage.spans[-1])] for passage in passages]


def test_the_server_writes_what_the_target_writes_here(run, server, target, output, tmp_path):
    rows = [*PROMPTS, {"prompt": "Why?", "response": "old"}]
    rows += [{"prompt": "Sum", "tools": [{"type": "function", "function": TOOL}]}]
    assert run(rows, endpoint=server.address) == 0
    *_, reasoned, called = (row["messages"][-1] for row in tiny.read_jsonl(output))
    assert reasoned == {"role": "assistant", "content": "Because.", "reasoning_content": "Hmm, so."}
    assert json.loads(called["tool_calls"][0]["function"]["arguments"]) == {"x": 7}

    here = {"target": target, "data": tmp_path / "in.jsonl", "output": tmp_path / "here.jsonl"}
    assert tiny.command("prepare", **here, max_new_tokens=80, target_devices="cpu") == 0
    assert supervised(output) == supervised(here["output"])
    assert (
        tiny.Job(target, output, tmp_path / "run").run(
            steps=1, drafter_layers=1, target_layer_ids=0
        )
        == 0
    )


def test_thinking_and_the_length_limit_reach_the_server(run, output, tmp_path):
    assert run([{"prompt": "Why?"}], thinking="false") == 0
    assert supervised(output, thinking=False) == ["No idea.<|im_end|>"]
    assert run([{"prompt": "Why?"}], max_new_tokens=10, output=tmp_path / "cut.jsonl") == 0
    assert supervised(tmp_path / "cut.jsonl") == ["<think>Hmm"]


def test_sampled_responses_depend_on_the_seed_and_the_row(run, proxy, tmp_path):
    def untruncated(request):
        # llama.cpp's own defaults would leave this sure target a single token to choose from.
        request.body |= {"top_k": 0, "top_p": 1, "min_p": 0, "grammar": "root ::= [a-z]{8}"}
        request.forward()

    proxy.fault = untruncated

    def sampled(name, seed):
        path, settings = tmp_path / name, {"endpoint_requests": 1, "max_new_tokens": 8}
        assert run(PROMPTS[:1] * 3, output=path, temperature=9, seed=seed, **settings) == 0
        return responses(path)

    first = sampled("a.jsonl", 1)
    assert len(set(first)) == 3
    assert sampled("b.jsonl", 1) == first != sampled("c.jsonl", 2)


def test_sharegpt_calls_are_sent_in_openais_form_and_texts_are_copied(run, proxy, output):
    turns = [("human", "Sum"), ("function_call", '{"name": "add", "arguments": {"x": 7}}')]
    turns += [("observation", "7")]
    row = {"conversations": [{"from": a, "value": b, "id": 1} for a, b in turns], "tools": [TOOL]}
    assert run([{"text": "plain"}, row], max_new_tokens=1) == 0
    (body,) = proxy.bodies
    _, called, result = body["messages"]
    function = {"name": "add", "arguments": '{"x": 7}'}
    assert called["tool_calls"] == [{"id": "c00001000", "type": "function", "function": function}]
    assert result == {"role": "tool", "content": "7", "tool_call_id": "c00001000"}
    text, written = tiny.read_jsonl(output)
    assert text["text"] == "plain"
    assert written["tools"] == body["tools"] == [{"type": "function", "function": TOOL}]


def test_requests_go_at_once_and_a_slow_one_holds_up_only_so_many(run, proxy, output, monkeypatch):
    monkeypatch.setattr(endpoint_responses, "_ROWS_AHEAD", 2)
    together, seen_meanwhile = threading.Barrier(4, timeout=120), []

    def fault(request):
        if not together.broken and len(proxy.bodies) <= 4:
            together.wait()
        if request.prompt == "Say 0":
            while len(proxy.bodies) < 8:
                time.sleep(0.01)
            time.sleep(0.2)
            seen_meanwhile.append(len(proxy.bodies))
        request.forward()

    proxy.fault = fault
    assert run(PROMPTS + PROMPTS[1:] * 4, endpoint_requests=4) == 0
    assert seen_meanwhile == [8]
    assert responses(output) == WORDS + WORDS[1:] * 4


def test_faults_that_pass_are_retried(run, proxy, output):
    faults = {
        "Say 0": [lambda r: r.reply(429, "slow down"), lambda r: r.reply(503, "loading")],
        "Say 1": [lambda r: r.reply(500, "oops"), lambda r: r.reply(502, "<html>")],
        "Say 2": [lambda r: None],
        "Say 3": [lambda r: r.reply(200, '{"choi', missing=50)],
    }
    proxy.fault = lambda r: (faults[r.prompt] or [type(r).forward]).pop()(r)
    assert run() == 0
    assert responses(output) == WORDS
    assert len(proxy.bodies) == 10


def test_a_request_that_hangs_is_sent_again(run, proxy, output):
    proxy.fault = lambda r: r.hang() if len(proxy.bodies) == 1 else r.forward()
    assert run(PROMPTS[:1], endpoint_timeout=1, endpoint_retries=30) == 0
    assert responses(output) == WORDS[:1]


@pytest.mark.parametrize(
    ("fault", "code", "tries", "message"),
    [
        (lambda r: r.reply(503, "busy"), 1, 2, "answered 503, in 2 attempts: busy"),
        (lambda r: r.reply(500, "oops"), 1, 2, "in.jsonl:3 fails, pass --bad-rows skip"),
        (lambda r: None, 1, 2, "no connection to http://127.0.0.1"),
        (lambda r: r.reply(404, "no"), 2, 1, "answered 404: no\n  --endpoint takes"),
        (lambda r: r.reply(200, "<html>\x1b"), 2, 1, "as OpenAI's API does: <html>\n"),
        (lambda r: r.reply(200, '{"choices": []}'), 2, 1, "does not answer as OpenAI's API"),
    ],
    ids=range(6),
)
def test_a_fault_that_stays_is_explained_and_a_rerun_continues(
    run, proxy, output, capsys, fault, code, tries, message
):
    proxy.fault = lambda r: fault(r) if r.prompt == "Say 2" else r.forward()
    assert run(endpoint_retries=1) == code
    assert message in capsys.readouterr().err
    assert proxy.prompts().count("Say 2") == tries
    assert responses(output) == WORDS[:2]

    proxy.fault, proxy.bodies = lambda r: r.forward(), []
    assert run() == 0
    assert set(proxy.prompts()) == {"Say 2", "Say 3"}
    assert responses(output) == WORDS


def test_a_silent_server_and_an_absent_one_are_explained(run, proxy, capsys):
    proxy.fault = lambda r: r.hang()
    assert run(endpoint_timeout=1, endpoint_retries=0, endpoint_model="any") == 1
    assert "timed out, in 1 attempt\n  if the URL is right, raise" in capsys.readouterr().err
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert run(endpoint=f"http://127.0.0.1:{closed.getsockname()[1]}", endpoint_retries=0) == 1
    assert "check the URL and that the server is running" in capsys.readouterr().err


def test_a_prompt_that_the_server_refuses_stops_the_command_or_is_skipped(run, output, capsys):
    rows = [PROMPTS[0], {"prompt": "x" * 2000}, PROMPTS[1]]
    assert run(rows) == 2
    err = capsys.readouterr().err
    assert "in.jsonl:2: " in err
    assert "context size" in err
    assert run(rows, bad_rows="skip") == 0
    assert "the server refused 1 row" in capsys.readouterr().err
    assert supervised(output) == ["zero<|im_end|>", "", "one<|im_end|>"]


@pytest.mark.parametrize(("status", "code"), [(500, 1), (400, 2)])
def test_no_row_is_skipped_while_the_server_fails_them_all(run, proxy, output, status, code):
    settings = {"bad_rows": "skip", "endpoint_retries": 0}
    proxy.fault = lambda r: r.forward() if r.prompt == "Say 0" else r.reply(status, "no engine")
    assert run(PROMPTS[:2], **settings) == code
    assert responses(output) == WORDS[:1]

    def fails_once_or_always(request):
        first = proxy.prompts().count(request.prompt) == 1
        if request.prompt == "Say 2" or (request.prompt == "Say 1" and first):
            request.reply(status, "no")
        else:
            request.forward()

    proxy.fault, proxy.bodies = fails_once_or_always, []
    assert run(**settings) == 0
    assert responses(output) == ["zero", "one", "", "three"]


def test_a_servers_own_word_for_a_finished_response_is_understood(run, proxy, output):
    proxy.fault = lambda r: r.reply(200, r.ask_server()[1].replace('"stop"', '"eos"'))
    assert run(PROMPTS[:1]) == 0
    assert supervised(output) == ["zero<|im_end|>"]


def test_a_finished_file_needs_no_server_and_another_is_never_touched(run, proxy, output, capsys):
    assert run() == 0
    whole = output.read_bytes()
    assert run(endpoint=proxy.endpoint + "/nowhere") == 0
    for changes in ({"max_new_tokens": 9}, {"thinking": "no"}, {"temperature": 1}, {"target": "b"}):
        assert run(**changes) == 2
        assert "out.jsonl:1 is not the answer to" in capsys.readouterr().err
    assert output.read_bytes() == whole


def test_one_of_several_models_must_be_the_target_or_be_named(run, proxy, monkeypatch, capsys):
    listing = json.dumps({"data": [{"id": "a"}, {"id": "b"}]})
    monkeypatch.setattr(proxy.RequestHandlerClass, "do_GET", lambda r: r.reply(200, listing))
    assert run() == 2
    assert 'but ["a", "b"]\n  name the one that is the target' in capsys.readouterr().err
    assert run(PROMPTS[:1], target="b") == 0
    assert run(PROMPTS[:2], target="b", endpoint_model="a") == 0
    assert [body["model"] for body in proxy.bodies] == ["b", "a"]


def test_ctrl_c_keeps_what_was_written(run, arguments, proxy, output):
    proxy.fault = lambda r: r.hang() if r.prompt == "Say 2" else r.forward()
    command = [sys.executable, "-X", "importtime", "-m", "trainer", *arguments()]
    with (
        output.with_suffix(".log").open("w+") as log,
        subprocess.Popen(command, cwd=tiny.ROOT, stderr=log) as process,
    ):
        while process.poll() is None and (
            not output.exists() or output.read_text().count("\n") < 2
        ):
            time.sleep(0.02)
        os.kill(process.pid, signal.SIGINT)
        assert process.wait() == 130
        log.seek(0)
        assert " torch\n" not in log.read()
    assert responses(output) == WORDS[:2]
    proxy.fault = lambda r: r.forward()
    assert run() == 0
    assert responses(output) == WORDS


def test_the_key_shows_nowhere_when_the_server_repeats_it(run, proxy, output, capsys):
    spellings = [KEY, urllib.parse.quote(KEY, safe=""), html.escape(KEY), KEY.replace("/", "\\/")]
    echo = " ".join([*spellings, KEY.replace("&", "\\u0026")])
    for status in (401, 400, 503, 200):
        # The second text is cut inside the key.
        for text in (echo, "x" * 390 + KEY):
            proxy.fault = lambda r, status=status, text=text: r.reply(status, text)
            assert run(endpoint_retries=0) in (1, 2)

    def in_the_response(request):
        request.reply(
            200, request.ask_server()[1].replace("zero", request.headers["Authorization"])
        )

    proxy.fault = in_the_response
    assert run() == 0
    assert responses(output)[0] == "Bearer [OPENAI_API_KEY]"
    shown = "".join(capsys.readouterr())
    assert shown.count(" ".join(["[OPENAI_API_KEY]"] * 5)) == 4
    assert "Zq7" not in shown + output.read_text()


@pytest.mark.parametrize(
    ("key", "message"),
    [("", "which is not set"), ("Zq7-wrong", "a key that it refuses"), ("Zq7\nb", "a line break")],
)
def test_a_missing_or_wrong_key_is_explained(run, monkeypatch, capsys, key, message):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    assert run() == 2
    err = capsys.readouterr().err
    assert message in err
    assert "Zq7" not in err


def test_a_placeholder_key_does_not_spoil_responses(run, proxy, output, monkeypatch):
    def with_the_real_key(request):
        request.headers.replace_header("Authorization", f"Bearer {KEY}")
        request.forward()

    proxy.fault = with_the_real_key
    monkeypatch.setenv("OPENAI_API_KEY", "zero")
    assert run(endpoint_model="any") == 0
    assert responses(output) == WORDS


@pytest.mark.parametrize(
    "url", ["{}?key=Zq7", "http://me:Zq7@127.0.0.1/v1", "127.0.0.1:8000", "http://127.0.0.1:Zq7"]
)
def test_a_url_that_is_wrong_or_holds_a_secret_is_refused_unquoted(run, proxy, capsys, url):
    assert run(endpoint=url.format(proxy.endpoint)) == 2
    err = capsys.readouterr().err
    assert "the endpoint must be" in err
    assert "Zq7" not in err


def test_a_missing_client_gets_the_pip_command(run, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "openai", None)
    assert run() == 2
    assert "-m pip install openai" in capsys.readouterr().err
