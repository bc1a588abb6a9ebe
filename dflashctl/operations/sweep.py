"""`sweep`: make one launch for each combination of values, and have the host queue them all."""

import itertools
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TypedDict, TypeVar

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import UsageError
from dflashctl.agent.common.redaction import redact_all
from dflashctl.agent.common.requests import LaunchRequest
from dflashctl.agent.common.secrets import spans
from dflashctl.agent.common.text import some
from dflashctl.config.values import MAX_TAG_LENGTH, parse_tag
from dflashctl.host.connection import Host
from dflashctl.operations.consent import confirmed
from dflashctl.operations.deploy import DeployOptions, deploy
from dflashctl.operations.launch import (
    LaunchOptions,
    announce_release,
    launch_request,
)
from dflashctl.operations.smoke import smoke_test

T = TypeVar("T")

MAX_TRIALS = 2000

_NAME = r"[^\s{}=]+"
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({_NAME})\}}")  # `${lr}` is Hydra's, or the shell's


class SweepTrial(TypedDict):
    tag: str
    params: dict[str, str]
    args: list[str]
    run: str | None  # null in a dry run


class Swept(TypedDict):
    sweep: str
    release: str | None  # null in a dry run
    trials: list[SweepTrial]


def sweep(
    host: Host, options: LaunchOptions, params: Mapping[str, Sequence[str]], dry_run: bool
) -> Swept:
    name, template = options.tag or "", launch_request(host, options)
    _check(params, [*options.args, *filter(None, options.variables.values())], template["secrets"])
    trials = expand(name, params, options.args)
    shown: list[SweepTrial] = redact_all(trials, template["secrets"])
    if dry_run:
        return {"sweep": name, "release": None, "trials": shown}
    if options.deploy:
        options.on_deploy(deployed := deploy(host, DeployOptions()))
    template["release"] = deployed["release"] if options.deploy else announce_release(host)
    launches = [_launch_of(trial, template) for trial in trials]

    def send(request: requests.Request[list[LaunchRequest], T]) -> T:
        return confirmed(lambda: host.request(request, launches), launches[0], options.confirm)

    smoke_test(host, launches[0], options.on_status, lambda: send(requests.CHECK_SWEEP))
    for trial, run_id in zip(shown, send(requests.SWEEP), strict=True):
        trial["run"] = run_id
    return {"sweep": name, "release": template["release"], "trials": shown}


def refuse_group(hosts: Sequence[Host], *_: object) -> Swept:
    raise UsageError(
        "a sweep runs on one host, since a group's members have no common queue for GPUs",
        f"sweep on a member, with -H {hosts[0].config.name}, or queue with `launch --after`",
    )


def parse_params(flags: Sequence[str]) -> dict[str, list[str]]:
    r"""Read each `NAME=A,B,C`. A comma inside brackets, or written `\,`, is part of a value."""
    params: dict[str, list[str]] = {}
    for text in flags:
        name, equals, listed = text.partition("=")
        if not equals:
            raise UsageError(f"--param {text} has no values", f"such as: --param {text}=1,2,3")
        if name in params:
            raise UsageError(f"--param names {name} twice", "list all its values in one --param")
        values, depth = [""], 0
        for piece in re.findall(r"\\,|.", listed, re.DOTALL):
            depth = max(0, depth + (piece in ("(", "[", "{")) - (piece in (")", "]", "}")))
            if piece == "," and not depth:
                values.append("")
            else:
                values[-1] += piece[-1]
        if depth:
            raise UsageError(f"--param {name} leaves a bracket open", "close it")
        params[name] = [value.strip() for value in values]
        if "" in params[name]:
            raise UsageError(f"--param {name} has an empty value", "remove the stray comma")
    return params


def expand(name: str, params: Mapping[str, Sequence[str]], args: Sequence[str]) -> list[SweepTrial]:
    """Return the trials, with the last parameter changing fastest."""
    combinations = [dict(zip(params, v, strict=True)) for v in itertools.product(*params.values())]
    return [
        {"tag": tag, "params": chosen, "args": [fill(arg, chosen) for arg in args], "run": None}
        for tag, chosen in zip(_tags(name, combinations), combinations, strict=True)
    ]


def fill(text: str, values: Mapping[str, str]) -> str:
    """Replace each `{name}`. Other braces stay, such as JSON's or a checkpoint's `{epoch}`."""
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)


def _check(params: Mapping[str, Sequence[str]], texts: Sequence[str], secrets: list[str]) -> None:
    if not params:
        raise UsageError("a sweep needs a --param", "such as: --param lr=1e-4,3e-4 -- --lr {lr}")
    used = {name for text in texts for name in _PLACEHOLDER.findall(text)}
    for name, values in params.items():
        if not re.fullmatch(_NAME, name) or not values:
            raise UsageError(f"--param {name!r} needs a name and values", "such as: lr=1e-4,3e-4")
        if any(spans(value, secrets) for value in values):
            raise UsageError(f"--param {name} has a secret, which tags show", "pass it with --env")
        if name not in used:
            others = some([f"{{{other}}}" for other in sorted(used - params.keys())])
            raise UsageError(
                f"no argument has {{{name}}}, so its trials would all be the same",
                f"they have {others}: correct one of the names"
                if others
                else f"put it in the job's arguments, such as: -- --{name} {{{name}}}",
            )
    if (total := math.prod(map(len, params.values()))) > MAX_TRIALS:
        raise UsageError(
            f"the sweep has {total:,} trials, and the limit is {MAX_TRIALS:,}",
            "give fewer values, or split it into several sweeps",
        )


def _tags(name: str, combinations: list[dict[str, str]]) -> list[str]:
    tags = ["-".join([name, *chosen.values()]) for chosen in combinations]
    with suppress(ValueError):
        # `pull` may save to a disk that ignores letter case.
        if len({parse_tag(tag).casefold() for tag in tags}) == len(tags):
            return tags
    digits = len(str(len(tags)))
    if len(name) + 1 + digits > MAX_TAG_LENGTH:
        most = MAX_TAG_LENGTH - 1 - digits
        raise UsageError(f"{name} leaves no room for a trial's number", f"use {most} characters")
    return [f"{name}-{number:0{digits}}" for number in range(1, len(tags) + 1)]


def _launch_of(trial: SweepTrial, template: LaunchRequest) -> LaunchRequest:
    launch, params = template.copy(), trial["params"]
    launch["tag"], launch["after"] = trial["tag"], True
    launch["trial"] = {"sweep": template["tag"], "params": params}
    if template["args"]:
        launch["args"] = trial["args"]
    elif trial["args"]:  # hosts.yaml has no `command`, so the arguments are the command
        launch["command"] = shlex.join(trial["args"])
    filled = {name: fill(text, params) for name, text in template["variables"].items() if text}
    launch["variables"], launch["env"] = template["variables"] | filled, template["env"] | filled
    return launch
