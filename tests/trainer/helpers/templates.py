"""Small chat templates that treat reasoning and tool calls as published ones do."""

from tests.trainer import tiny


def _template(assistant, opening=""):
    turn = "{% if m.role == 'assistant' %}" + assistant + "{% else %}{{ m.content }}{% endif %}"
    return tiny.CHATML.replace("{{ m.content }}", turn).replace(
        "assistant\n", f"assistant\n{opening}"
    )


def _calls(arguments):
    call = "call {{ c.function.name }} " + arguments
    return "{{ m.content }}{% for c in m.tool_calls %}" + call + "{% endfor %}"


_THOUGHT = "{% if loop.last %}<t>{{ m.reasoning_content }}</t>{% endif %}"
_OPENED = "<t>{{ '</t>' if enable_thinking is false }}"

# Like Qwen3: it keeps the last turn's reasoning, and takes arguments in either form.
EITHER = _template(
    _THOUGHT + _calls("{% set a = c.function.arguments %}{{ a if a is string else a | tojson }}"),
    "{{ '<t></t>' if enable_thinking is false }}",
)
# Like Qwen3.5: the prompt opens the reasoning, and arguments must be an object.
OBJECTS = _template(
    _THOUGHT + _calls("{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}"),
    _OPENED,
)
# Like Llama 3.1: no reasoning, exactly one call, and whatever the arguments are is encoded.
ENCODES = _template(
    "{{ raise_exception('one call') if 'tool_calls' in m and m.tool_calls | length != 1 }}"
    + _calls("{{ c.function.arguments | tojson }}")
)
# Like R1-Distill: the prompt opens the reasoning, and a stored turn shows neither it nor calls.
DROPS = _template("{{ m.content.split('</t>')[-1] }}", "<t>")
# Like QwQ and DeepSeek-V3: the same, but it shows calls, and pastes their arguments in.
PASTES = "{# </t> #}" + _template(_calls("{{ '' + c.function.arguments }}"), "<t>")
# Like gpt-oss: the reasoning is called `thinking`, and special tokens in the content are refused.
CHANNELS = _template(
    "{{ raise_exception('tags') if '<|im_start|>' in m.content }}"
    "{% if 'thinking' in m %}<|im_start|>{{ m.thinking }}{% endif %}<|im_start|>{{ m.content }}"
)
# Like Mistral: each call and each result needs an id of nine characters.
IDS = _template(_calls("{{ raise_exception('id') if c.id | length != 9 }}")).replace(
    "{% else %}{{ m.content }}", "{% else %}{{ m.tool_call_id }}{{ m.content }}"
)
