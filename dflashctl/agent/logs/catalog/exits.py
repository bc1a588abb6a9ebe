"""Read how a process ended from the words of any launcher or shell."""

from __future__ import annotations

import re
from typing import NamedTuple

# Each signal has its Linux number, since a log may be read on another system.
_SIGNALS = {
    "killed": {"KILL": 9},
    "crashed": {"ILL": 4, "TRAP": 5, "ABRT": 6, "BUS": 7, "FPE": 8, "SEGV": 11},
    "terminated": {"HUP": 1, "INT": 2, "QUIT": 3, "TERM": 15},
}
# How the C library describes them, in its most used languages.
_DESCRIPTIONS = {
    "killed": "Killed|已杀死|已砍掉|強制終了|죽었음|Убито|Вбито|Getötet|Processus arrêté|Morto|"
    "Terminado (killed)|Ucciso|Unicestwiony|Öldürüldü|Gedood|Dödad",
    "crashed": "Segmentation fault|Aborted|Bus error|Illegal instruction|Floating point exception|"
    "Abort trap|段错误|已放弃|已中止|总线错误|非法指令|浮点数例外|程式記憶體區段錯誤|中止|"
    "세그멘테이션 오류|중지됨|Ошибка сегментирования|Аварийный останов|Ошибка шины|"
    "Speicherzugriffsfehler|Abgebrochen|Erreur de segmentation|Abandon|Abortado|Annullato|"
    "Violación de segmento|Falha de segmentação|Errore di segmentazione",
    "terminated": "Terminated|Hangup|已终止|終了しました|종료됨|Завершено|Beendet|Complété|"
    "Terminado|Terminato",
}
_KINDS = {
    name.lower(): kind
    for kind, signals in _SIGNALS.items()
    for name in (
        *_DESCRIPTIONS[kind].split("|"),
        *(f"SIG{name}" for name in signals),
        *map(str, signals.values()),
    )
}
_DESCRIBED = [name for names in _DESCRIPTIONS.values() for name in names.split("|")]
_DESCRIPTION = "|".join(map(re.escape, _DESCRIBED))

_SIGNAL = (
    r"(?i)\b(?:exited|terminated|killed|died|aborted|interrupted|failed)\b.{0,40}?\bsignals?\b"
    rf"[:. ]+(\d+|SIG[A-Z]+|{_DESCRIPTION})\b"
    r"|\b(SIG[A-Z]+)\)? (?:\(@\w+\) )?received (?:by PID|at time)"
    r"|\b(?:caught|received|got|fatal) signal:? (?!(?:1|2|3|15)\b)(\d+)\b"
    r"|\] Signal: [A-Z][a-z ]+ \((\d+)\)"
)
_CODE = (
    r"(?i)\b(?:(?:exit|return)[ _-]?(?:code|status)|terminated with code"
    r"|exit(?:ed|s|ing)? with (?:\w+ )?(?:code|status))"
    r"(?: is| of| was)?[ :=(\[]{1,12}(-?\d{1,10})\b(?!\.\d)"
)
# A code that stands for no signal counts only where it is a launcher's, and not that of some tool.
_LAUNCHED = r"(?i)\b(?:rank|tasks?|process|child|job|launch|container|command|python|ssh)|^\W*exit"
# A shell prints the description after a process id, or alone, where it may be glued to a bar.
_AFTER_A_PID = (
    rf"\S: \S+ \d+[:\uff1a] +\d+ ({_DESCRIPTION})|^(?:\[\d+\][ +\d-]*|zsh: )(?i:({_DESCRIPTION})) "
)
_ALONE = (
    rf"(?:^ *|(?<=[\d\]sp])|[\]Z] |tasks? [\d,-]+: )({_DESCRIPTION})"
    r"(?: *[(\uff08].{2,30}[)\uff09]|: \d+)? *$"
)
HINTS = (
    *("exit", "return code", "return_code", "return status", "signal", "received by PID"),
    *("received at time", *_DESCRIBED),
)
_LOWER_HINTS = [hint.lower() for hint in (*HINTS, "returncode")]


class Exit(NamedTuple):
    kind: str  # the id of a failure
    start: int  # where in the line it is stated
    by_signal: bool


def mentions_an_exit(line: str) -> bool:
    """Whether `read_exit` could find something in this line, if it had other numbers."""
    patterns = (_SIGNAL, _AFTER_A_PID, _ALONE, _CODE)
    return _has_a_hint(line) and any(re.search(pattern, line) for pattern in patterns)


def _has_a_hint(line: str) -> bool:
    return any(map(line.lower().__contains__, _LOWER_HINTS))


def read_exit(line: str) -> Exit | None:
    """Return the signal, or the exit code other than 0, that a line reports."""
    if not _has_a_hint(line):
        return None
    for pattern in (_SIGNAL, _AFTER_A_PID, _ALONE):
        found = re.search(pattern, line)
        if found and (kind := _KINDS.get(found[found.lastindex or 0].lower())):
            return Exit(kind, found.start(), True)
    if not (found := re.search(_CODE, line)) or not (code := int(found[1])):
        return None
    # Python negates a signal's number, a shell adds 128, and a negative exit code wraps around.
    number = -code if code < 0 else 256 - code if code > 240 else code - 128
    # Programs return -1, -2 and -3 of their own accord.
    kind = _KINDS.get(str(number)) if number > 3 or code in (129, 130) else None
    if not kind and "exitcode" not in line and not re.search(_LAUNCHED, line):
        return None
    return Exit(kind or "worker-died", found.start(), bool(kind))
