"""The host's half of `diagnose`: the verdict, with what only a look at the cards can add."""

from __future__ import annotations

from ..common.errors import HostError
from ..common.messages import ENDED_STATES, HELD_MIB, Finding, Gpu, RunQuery, RunStatus
from ..common.text import some
from ..logs.diagnosis import as_warning, finding
from ..logs.signatures import identify
from ..store.context import Context
from ..store.queue import meant
from ..store.runs import Run
from ..system.nvidia import read_cards
from ..system.processes import all_processes
from .gpus import add_holders
from .status import Judge, status_of
from .watch import settled


def diagnose(context: Context, query: RunQuery) -> RunStatus:
    run = meant(context.workspace, query["tag"], context.place["group"])
    if not isinstance(run, Run):
        return status_of(run)
    status = settled(context, Judge(run))
    if status["state"] not in ("succeeded", "stopped"):
        known = {found["id"] for found in status["findings"]}
        notes = _of_the_cards(context, run, status)
        status["findings"] += [note for note in notes if note["id"] not in known]
    return status


def _of_the_cards(context: Context, run: Run, status: RunStatus) -> list[Finding]:
    try:
        cards = read_cards(context.place)
    except HostError as error:
        known = identify(error.message)
        kind = known[0].id if known else "cuda-unavailable"
        return [as_warning(finding(kind, error.message, error.hint))]
    add_holders(cards)
    own = {process.pid for process in run.job(all_processes())}
    in_use = [card for card in cards if any(h["pid"] in own for h in card["holders"])]
    if run.record["gpus"] is not None:
        cards = [card for card in cards if card["index"] in run.record["gpus"]]
    elif in_use:
        cards = in_use
    notes = [
        as_warning(finding("gpu-lost", f"GPU {card['index']} reports '{card['fault']}'"))
        for card in cards
        if card["fault"]
    ]
    ended = status["state"] in ENDED_STATES and not own
    return notes + [
        finding("gpu-shared", text) for card in cards if (text := _sharers(card, own, ended))
    ]


def _sharers(card: Gpu, own: set[int], ended: bool) -> str | None:
    used = card["memory_used_mib"] or 0
    if used < HELD_MIB:
        return None
    others = [
        f"{holder['command']} (pid {holder['pid']}{', tag ' + tag if tag else ''})"
        for holder in card["holders"]
        for tag in [holder["tag"]]
        if holder["pid"] not in own
    ]
    in_use = f"GPU {card['index']} has {used} MiB in use"
    if others:
        return f"{in_use}, and is held by {some(others)}"
    # In a container, nvidia-smi also lists the processes of the Proxmox host and other containers.
    if ended or len(card["processes"]) > len(card["holders"]):
        return f"{in_use}, and is held by a process that cannot be seen from here"
    return None
