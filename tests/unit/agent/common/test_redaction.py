"""Masking leaves alone the fixed words that programs compare."""

from typing import Literal, get_args, get_origin, get_type_hints, is_typeddict

from dflashctl.agent.common import requests
from dflashctl.agent.common.redaction import IDENTIFIER_KEYS, redact_all


def keys_of_fixed_words(kind, key=None):
    if get_origin(kind) is Literal:
        yield key
    elif is_typeddict(kind):
        for name, inner in get_type_hints(kind).items():
            yield from keys_of_fixed_words(inner, name)
    else:
        for inner in get_args(kind):
            yield from keys_of_fixed_words(inner, key)


def test_every_fixed_word_in_a_reply_is_under_an_identifier_key():
    declared = get_type_hints(requests).values()
    keys = {key for kind in declared for key in keys_of_fixed_words(get_args(kind)[-1])}
    assert {"state", "severity"} <= keys <= IDENTIFIER_KEYS


def test_text_is_masked_at_any_depth_under_any_other_key():
    reply = {"state": "failed", "new": [{"text": "it failed", "number": 1}], "none": None}
    masked = {"state": "failed", "new": [{"text": "it ***", "number": 1}], "none": None}
    assert redact_all(reply, ["failed"]) == masked
