"""The shapes of the records in a workspace. A record that does not fit its shape is damaged.

Each shape accepts what every earlier dflashctl wrote, so a key that is added later is optional.
"""

from __future__ import annotations

import re

from ..common.shapes import NUMBER

_TEXT, _AMOUNT, _COUNT = (str, None), (int, float, None), (int, None)
_EARLIER_RUN = (re.compile(r"\d+-\w+"), None)
_PROCESS = {"pid": int, "started": int, "boot": str}
_MEMBER = {"group": str, "launch": str, "node_rank": int, "nodes": int, "address": str, "port": int}
_SPEC = {
    **dict.fromkeys(["id", "tag", "session", "release", "command"], str),
    "args": [str],
    "gpus": ([int], None),
    "member?": (_MEMBER, None),
    **dict.fromkeys(["owner?", "job?"], _TEXT),
    "variables?": {str: _TEXT},
    "need_gpus?": _COUNT,
    "trial?": ({"sweep": str, "params": {str: str}}, None),
}
_FINDING = dict.fromkeys(["id", "severity", "message", "advice"], str)
_EVENT = {
    **dict.fromkeys(["line", "last_line", "headway", "repeats"], int),
    **dict.fromkeys(["id", "thread"], _TEXT),
    **dict.fromkeys(["rank", "serial"], _COUNT),
    "message": str,
    "fatal": bool,
    "time": _AMOUNT,
}
# The fields that health.json and supervision.json share.
_PROGRESS = {
    **dict.fromkeys(["first_progress?", "last_progress?", "moved?"], _AMOUNT),
    **dict.fromkeys(["arrivals?", "bad_losses?"], int),
    "gaps?": [NUMBER],
    "longest_pause?": NUMBER,
    "marks?": [[NUMBER, NUMBER]],
    "step?": _COUNT,
    "metrics?": {str: (int, float, None)},
    "loss_name?": _TEXT,
}
_SNAPSHOT = {
    **_PROGRESS,
    **dict.fromkeys(["offset", "lines", "headway?", "laps?", "strength?", "loss_strength?"], int),
    **dict.fromkeys(["mark?", "skipped_at?", "first_bad_line?", "bar_total?"], _COUNT),
    **dict.fromkeys(["last_output?", "last_bad_loss?"], _AMOUNT),
    "progress": {
        **dict.fromkeys(["step?", "total_steps?", "loss?", "tokens_per_s?"], _AMOUNT),
        **dict.fromkeys(["steps_per_s?", "eta_seconds?"], _AMOUNT),
    },
    **dict.fromkeys(["rising?", "epoch?", "epochs?", "first_epoch?"], _COUNT),
    **dict.fromkeys(["section?", "bad_name?"], str),
    "printed_step?": int,
    "columns?": [str],
    "unnamed?": list,
    "other_bar?": [int],
    "recent?": dict,
}
_POINTS = [[NUMBER, NUMBER]]

RUN = {
    **_SPEC,
    "python": str,
    "copy_to": _TEXT,
    "clear": [str],
    "started": NUMBER,
    "supervisor": _PROCESS,
    "old_log": _TEXT,
    "stall_after?": _AMOUNT,
    "resumes?": _EARLIER_RUN,
    "clock_offset?": NUMBER,
    "gpu_ids?": ([int], None),
    "progress_pattern?": _TEXT,
}
OUTCOME = {
    "state": ("succeeded", "failed", "stopped"),
    "exit_code": _COUNT,
    "ended": NUMBER,
    "interrupted_by": _TEXT,
    "left_running?": [str],
}
SNAPSHOT = (
    {**_SNAPSHOT, "format": 1, "dead_threads": [dict], "last_exception": (dict, None)},
    {
        **_SNAPSHOT,
        "troubles": {
            "found": [_EVENT],
            **dict.fromkeys(["excused_until?", "added?", "lines_noted?"], int),
            **dict.fromkeys(["excused_serial?", "flooded_at?", "ended_at?"], _COUNT),
            "overflows?": (dict, None),
        },
        "tracebacks": {
            "open": [dict],
            "closed": [dict],
            **dict.fromkeys(
                ["serial", "announced?", "unnamed?", "sentences?", "paragraph_lines?"], int
            ),
            "gap?": _COUNT,
            "prefix?": str,
        },
        "ending": str,
        "pattern_too_slow": bool,
    },
)
SUPERVISION = {
    "attempt_started": NUMBER,
    "restarts": [str],
    "stall": ({"at": NUMBER, "message": str, "certain": bool}, None),
    "intervention": ({"state": str, "findings": [_FINDING]}, None),
    "gave_up": _TEXT,
    "oom_kills": int,
    "starved": bool,
    "full_disks": [str],
    "observed?": {
        **_PROGRESS,
        **dict.fromkeys(["steps_seen?", "checked_serial?"], int),
        "total?": _COUNT,
        "steps_per_s?": _AMOUNT,
        "deaths?": [{"event": _EVENT, "steps_before": int, "role": str}],
        "refuted?": [int],
        "trainers?": {str: _TEXT},
    },
    "lost_gpu?": ({"message": str, "in_use": bool}, None),
    "warnings?": [_FINDING],
    "startup?": {"activity": _TEXT, "since": _AMOUNT, "seconds": {str: NUMBER}},
}
CURVES = {
    "hook": {str: _POINTS},
    "loss_name": _TEXT,
    "hook_leads": bool,
    "log": ({"loss": _POINTS, "tokens_per_s": _POINTS, "metrics": {str: _POINTS}}, None),
}
STACKS = {
    "taken": NUMBER,
    "processes": [
        {"pid": int, "command": str, "source": str, "threads": [{"name": str, "frames": [dict]}]}
    ],
}
NOTIFY = {"message": str}
STOP = {"by": _TEXT}
QUEUE_ENTRY = {
    **_SPEC,
    "queued": NUMBER,
    "waiter": _PROCESS,
    "waits_for": str,
    "resumes?": _EARLIER_RUN,
    "ending": ({"state": str, "message": str, "hint": str}, None),
}
TURNS = {"turns": {str: [int, int]}}
CHECKOUT = {"files": {str: str}, "links": {str: str}, "generation?": _TEXT}
RELEASE = {
    "created": NUMBER,
    "files": {str: {"sha256": str, "size": int, "executable": bool}},
    "git?": ({"commit": str, "branch": _TEXT, "dirty": bool}, None),
    "deployers?": {str: [str]},
}
CURRENT = {
    "release": str,
    "activated": NUMBER,
    "earlier?": ([str], None),
    "order?": [str],
    "by?": _TEXT,
}
WORKSPACE = {"project": str}
