"""From --param to trials."""

import pytest

from dflashctl.agent.common.errors import UsageError
from dflashctl.operations.sweep import expand, parse_params


def tags(name, *flags):
    return [trial["tag"] for trial in expand(name, parse_params(flags), [])]


@pytest.mark.parametrize(
    ("flag", "values"),
    [
        ("x=1e-4, 3e-4", ["1e-4", "3e-4"]),
        ("x=[64,64],[128,(1,2)]", ["[64,64]", "[128,(1,2)]"]),
        (r"x=a\,b,c=d", ["a,b", "c=d"]),
        ('x={"a":1,"b":2},C:\\data', ['{"a":1,"b":2}', "C:\\data"]),
    ],
)
def test_values_are_split_at_their_own_commas(flag, values):
    assert parse_params([flag]) == {"x": values}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["lr"], "has no values"),
        (["lr=1,,2"], "empty value"),
        (["lr=1", "lr=2"], "twice"),
        (["lr=[1,2"], "bracket open"),
    ],
)
def test_a_bad_param_is_named(flags, said):
    with pytest.raises(UsageError, match=said):
        parse_params(flags)


def test_tags_hold_the_values_unless_those_are_illegal_long_or_alike():
    assert tags("s", "lr=1e-4,3e-4", "bs=8,16") == [
        "s-1e-4-8",
        "s-1e-4-16",
        "s-3e-4-8",
        "s-3e-4-16",
    ]
    for flag in ("m=org/small,org/big", f"m=a,{'b' * 49}", "m=a,a", "m=gelu,GELU"):
        assert tags("s", flag) == ["s-1", "s-2"]
    assert tags("s", "a=1-2,1", "b=3,2-3") == ["s-1", "s-2", "s-3", "s-4"]
    assert tags("s", "m=" + ",".join(f"/{n}" for n in range(10)))[::9] == ["s-01", "s-10"]
    with pytest.raises(UsageError, match="no room"):
        tags("s" * 49, "lr=1")


def test_only_the_sweeps_names_are_filled_and_only_once():
    args = ["--lr={lr}", "{epoch}-{opt.name}", '{"lr": {lr}}', "${lr}"]
    [trial] = expand("s", {"lr": ["{opt.name}"], "opt.name": ["$(x) \\1"]}, args)
    assert trial["args"] == ["--lr={opt.name}", "{epoch}-$(x) \\1", '{"lr": {opt.name}}', "${lr}"]
