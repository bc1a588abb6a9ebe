"""What a launch takes from earlier ones. Nothing here connects."""

from dataclasses import replace

import pytest

import dflashctl
from dflashctl.agent.common.errors import UsageError
from dflashctl.config.load import Inventory
from dflashctl.host.connection import Host
from dflashctl.operations.launch import keep_arguments, keep_place, launch_request, repeat
from dflashctl.operations.resume import repeating

PLAIN = replace(repeating(""), from_run=None, tag="a")
PLAIN = replace(PLAIN, flags={**PLAIN.flags, "after": False})
HOSTS = "command: train\njobs: {eval: score}\nenv: {KEY: '${KEY}'}\nhosts: {here: {}}\n"


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("KEY", "a-long-secret")
    (tmp_path / "hosts.yaml").write_text(HOSTS)
    notices = []
    host = Host(Inventory(tmp_path / "hosts.yaml").pick()[0], notices.append)
    host.notices = notices
    return host


def spec(number=1, **keys):
    known = {"tag": "a", "session": "own", "release": "r", "command": "old", "gpus": [1]}
    return {"id": f"{number}-x", "args": [], **known, **keys}


def place(request):
    return request["need_gpus"], request["session"], request["gpus"]


@pytest.mark.parametrize(
    ("had", "given", "expected"),
    [
        (None, {}, (None, "own", [1])),
        (None, {"need_gpus": 2}, (2, "train", None)),
        (1, {}, (1, "train", None)),
        (1, {"need_gpus": 2}, (2, "train", None)),
        (1, {"gpus": [0]}, (None, "own", [0])),
        (1, {"session": "s"}, (None, "s", None)),
    ],
)
def test_gpus_that_the_queue_gave_are_asked_for_again_and_never_taken(host, had, given, expected):
    past = spec(need_gpus=had)
    for tag in (None, "a"):
        options = replace(PLAIN, tag=tag, **given)
        repeat(host, options, again := launch_request(host, options), past)
        earlier = {"run": past, "live": True, "launches": [past]}
        keep_place(host, options, bare := launch_request(host, options), earlier)
        assert (place(again), place(bare), bare["tag"]) == (expected, expected, "a")


@pytest.mark.parametrize(("had", "expected"), [(None, None), (2, 2)])
def test_a_named_tag_that_has_ended_keeps_only_its_need_of_gpus(host, had, expected):
    past, request = spec(need_gpus=had), launch_request(host, PLAIN)
    keep_place(host, PLAIN, request, {"run": past, "live": False, "launches": [past]})
    assert place(request) == (expected, "train", None)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({}, "drops the arguments of run 1 of a: --env S=1 -- lr=1"),
        (
            {"args": ["lr=2"], "variables": {"S": "2"}},
            "replaces the arguments of run 1 of a: -- lr=1",
        ),
        ({"args": ["lr=1", "more"], "variables": {"S": "1"}}, None),
        ({"job": "eval"}, "drops the arguments of run 2 of a: -- test"),
        ({"job": "eval", "args": ["test"]}, None),
    ],
)
def test_a_launch_names_what_it_leaves_out_of_the_same_jobs_arguments(host, given, said):
    launches = [spec(2, job="eval", args=["test"]), spec(args=["lr=1"], variables={"S": "1"})]
    options = replace(PLAIN, **given)
    keep_arguments(host, options, launch_request(host, options), launches)
    assert [one.splitlines()[0] for one in host.notices] == (
        [f"this launch {said}"] if said else []
    )


def test_same_args_takes_todays_command_of_the_last_job_and_appends(host):
    options = replace(PLAIN, same_args=True, args=["-v"], variables={"KEY": "open"})
    request = launch_request(host, options)
    keep_arguments(host, options, request, [spec(job="eval", args=["x"], variables={"KEY": None})])
    assert (request["command"], request["args"]) == ("score", ["x", "-v"])
    assert (request["env"], request["from_laptop"]) == ({"KEY": "open"}, [])
    with pytest.raises(UsageError, match="a has no earlier launch"):
        keep_arguments(host, options, request, [])


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"job": "evil"}, "has no 'evil'"),
        ({"env": ["1=2"]}, "cannot name a variable"),
        ({"env": {"NOT_EXPORTED": None}}, "NOT_EXPORTED is not set"),
        ({"env": {"URL": "a-long-secret@example.com"}}, "would record a secret"),
        ({"env": ["CUDA_VISIBLE_DEVICES=0"], "need_gpus": 1}, "sets CUDA_VISIBLE_DEVICES itself"),
        ({"timeout": "5m"}, "--timeout limits --wait"),
        ({"same_args": True, "from_run": 1}, "already repeats"),
    ],
)
def test_bad_flags_are_refused(host, given, error):
    with (
        dflashctl.connect(config=host.config.file) as client,
        pytest.raises(UsageError, match=error),
    ):
        client.launch("a", **given)
