"""Recognize the last words of a program by their form, whatever they say."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Form(NamedTuple):
    """One way in which programs report a failure without a Python traceback."""

    name: str
    hints: tuple[str, ...]  # the shape of each line of this form holds the shape of one
    pattern: str
    # Healthy jobs print a weak form too, so it counts only as the end of a log.
    weak: bool = False
    kind: str | None = None  # its id, unless its words give a better one
    # Whether a broad signature may name it, or must do so for it to count at all.
    naming: Literal["never", "optional", "required"] = "optional"


_WORDS = r"(?![-\d\s.]|nan|inf\b|tensor\()."  # and not the value of a metric
_EXCEPTION = r"(?:\w+\.)*[A-Z]\w*(?:Error|Exception)(?:\([\w.]+\))?: +" + _WORDS
_AFTER_A_PREFIX = r"(?:^|[\])>|Z] ?|: | - )"
_COMPLAINT = (
    r"(?=.{0,300}?(?i:fail|can ?not|can't|could ?n[o']t|unable|\bnot\b|invalid|missing|exceed|abort"
    r"|died|dead|crash|exception|denied|refus|time[d ]*out|must|unsupported|unknown|unexpected"
    r"|out of|\bnan\b|exiting|error|\bno (?:such|module|.{0,60}(?:found|available))))"
)

# The shape of glog's `E0102 03:04:05`. As a plain hint, it would select each `time: 0:00:01` too.
GLOG_ERROR = "e::"

FORMS = (
    Form(
        "a failed check in native code",
        ("check failed", "f::", ":::f", "llvm error", "assertion", "fatal "),
        r"(?<!\w)F\d{4} \d\d:\d\d:|\d: F \S+:\d+\]|[\]:] Check failed: |LLVM ERROR: "
        r"|:\d+: .*Assertion [`'\"].* failed|Fatal Python error: ",
        kind="crashed",
        naming="never",
    ),
    Form(
        "an uncaught C++ exception or a panic",
        ("what():", "terminate called", "libc++abi", "panicked at"),
        r"\bwhat\(\): |terminate called |libc\+\+abi.*: terminat"
        r"|thread '.*panicked at ",
        kind="crashed",
    ),
    Form(
        "a program that could not start",
        ("error", "can't open file", "no module named", "not override", "primary config"),
        r"^\S+\.py: error: |: error: (?:unrecognized arg|the following arg|argument )"
        r"|error while loading shared libraries|symbol lookup error"
        r"|python[\d.]*: (?:can't open file|No module named|Error while finding module)"
        r"|^Could not override '|^Cannot find primary config|^Error (?:merging|parsing) override",
    ),
    Form(
        "a scheduler or a cluster that ended a process",
        ("cancelled at", "worker died", "bad termination", "mpi_abort"),
        r"\*\*\* (?:JOB|STEP) .* CANCELLED AT |A worker died or was killed|= +BAD TERMINATION"
        r"|MPI_ABORT was invoked",
    ),
    Form(
        "an exception with no traceback",
        ("error", "exception"),
        _AFTER_A_PREFIX + _EXCEPTION,
        weak=True,
        kind="exception",
    ),
    Form(
        "a message that begins with `error:`",
        ("error", "fatal", "panic:"),
        rf"{_AFTER_A_PREFIX}(?:(?i:fatal(?: \w+)? error)|[Ee]rror(?: #\d+)?|panic): +{_WORDS}"
        rf"|^(?:ERROR|FATAL): +{_WORDS}|\b(?i:(?:CUDA|cuDNN|NCCL) error)\b"
        r"|^(?:\S+: )?Error (?:in|while|\w+ing|response) ",
        weak=True,
    ),
    Form(
        "a shell's complaint",
        ("sh:", "env:", ": line "),
        r"^(?:\S*(?:\.|\b(?:ba|z)?)sh|\S*\benv|\S+(?=: line \d+: )): " + _COMPLAINT,
        weak=True,
    ),
    Form(
        "a complaint that is logged as ERROR, CRITICAL or FATAL",
        ("error", "critical", "fatal", GLOG_ERROR, ":::etensorflow", ":::eexternal", "cpp:]"),
        r"(?:(?<![\w/])(?:ERROR|CRITICAL|FATAL)\b|(?<!\w)E\d{3,4} \d\d:\d\d:"
        r"|(?:\d: |\[)E \S+:\d+\])" + _COMPLAINT,
        weak=True,
    ),
    Form(
        "a plain statement that the job failed",
        ("training failed", "job failed", "training crashed", "training aborted"),
        r"(?i)\b(?:training|job) (?:failed|crashed|aborted)\b",
        weak=True,
    ),
    Form(
        "a plain complaint about a known kind of failure",
        ("failed to", "could not", "cannot", "unable to", "NCCL WARN"),
        r"^(?:\S+: )?(?i:failed to|could not|cannot|unable to) "
        r"|NCCL WARN .*(?:Connect to .* failed|Cuda failure|Call to \w+ failed|Got completion)",
        weak=True,
        naming="required",
    ),
)
