"""What a traceback is called, and which of its lines its message keeps."""

import pytest

from dflashctl.agent.logs.analyzer import LogAnalyzer
from dflashctl.agent.logs.diagnosis import diagnose
from dflashctl.agent.logs.failures import IN_THE_LOG
from tests.unit.agent.logs.test_diagnosis import crash, findings, ids, steps

CHAIN = "\nThe above exception was the direct cause of the following exception:\n\n"


@pytest.mark.parametrize("row", [row for row in IN_THE_LOG if row.broad], ids=lambda row: row.id)
def test_a_broad_signature_names_a_traceback_and_is_no_error_alone(row):
    for signature in row.broad:
        text = signature.replace("...", " 12 ")
        exception = text[1:] + ": 1" if text[0] == "^" else f"Oops: {text}"
        assert ids(crash(exception)) == [row.id], signature
        assert ids(f"note: {text} here\n" + "wrote a shard\n" * 60) == [], signature


@pytest.mark.parametrize(
    ("exception", "expected", "cause"),
    [
        ("RuntimeError: Failed to import a:\nNo module named 'b'", "missing-module", "named 'b'"),
        (
            "ImportError: \nT needs b, but it was not found in your environment",
            "missing-module",
            "b",
        ),
        ("RuntimeError: in Net:\n\tsize mismatch for fc.weight", "shape-mismatch", "fc.weight"),
        ("DataLossError (see above): Checksum does not match", "bad-checkpoint", "Checksum"),
        (
            "DistBackendError: NCCL error\nncclInvalidUsage: bad use.\nLast error:\nno GPU 3",
            "nccl-error",
            "no GPU 3",
        ),
        (
            "DistBackendError: NCCL error\nLast error:\nNet : Connection closed by remote peer",
            "peer-lost",
            "remote peer",
        ),
        (
            'RayTaskError(KeyError): ray::f()\n  File "a.py", line 1, in f\n    g()\nKeyError: 7',
            "exception",
            "ray::f() KeyError: 7",
        ),
        (
            "ProcessRaisedException: \n\n-- Process 0 failed with this error:\n"
            + crash("KeyError: 7"),
            "exception",
            "KeyError: 7",
        ),
        ("BadError: Graph error:\n\nNode: 'a'\nindices[3] is 99", "exception", "indices[3] is 99"),
        (f"CalledProcessError: {'--x ' * 400} died with <Signals.SIGKILL: 9>", "killed", "SIGKILL"),
    ],
    ids=lambda value: value[:20],
)
@pytest.mark.parametrize("prefix", ["", "[rank3]: "])
def test_the_message_holds_the_cause(exception, expected, cause, prefix):
    [found] = findings(crash(exception, prefix))
    assert (found["id"], cause in found["message"][:300]) == (expected, True)


def test_a_message_leaves_out_boilerplate_and_the_log_that_follows():
    error = "RuntimeError: CUDA error: odd"
    text = crash(f"{error}\nCUDA kernel errors might be asynchronously reported.")
    assert findings(text + "INFO closing the writer now\n")[0]["message"] == error


def test_a_chain_shows_its_last_exception_and_its_first():
    text = CHAIN.join(
        map(crash, ["FileNotFoundError: a.bin", "KeyError: 1", "ValueError: no data"])
    )
    [found] = findings(text)
    assert found["message"] == "ValueError: no data; it followed FileNotFoundError: a.bin"
    assert found["id"] == "missing-file"


def test_a_thread_that_dies_of_a_family_keeps_its_id_and_gets_the_advice():
    [found] = findings(crash("OSError: Too many open files", thread="a"))
    assert (found["id"], "ulimit" in found["advice"]) == ("thread-died", True)


def test_a_job_that_went_on_has_recovered_from_a_family():
    assert ids(crash("OSError: No such file") + "wrote a shard\n" * 60) == []


def test_errors_of_one_family_are_folded_only_if_they_say_the_same():
    text = "".join(crash(f"FileNotFoundError: {name}") for name in ("a1", "b", "a2"))
    assert [found["count"] for found in findings(text)] == [2, 1]


def test_a_prefix_that_differs_on_each_line():
    lines = crash("TypeError: f() takes 1 positional argument\nIt was given two of them.")
    text = "".join(
        f"[job] {c}2031T03:04Z {line}\n"
        for c, line in zip("Bo1ux", lines.splitlines(), strict=True)
    )
    [found] = findings(text)
    assert (
        found["message"] == "TypeError: f() takes 1 positional argument It was given two of them."
    )


def test_a_traceback_of_ipython():
    text = "NameError      Traceback (most recent call last)\nCell In[3], line 1\n----> 1 x\n\n"
    [found] = findings(text + "NameError: no x\n" + "-----\nnote\n" * 3)
    assert found["message"] == "NameError: no x"


@pytest.mark.parametrize(
    "text",
    [
        "WARNING Exception in thread prefetch-0, retrying:\n",
        "WARNING Exception in thread prefetch-0:\n" + crash("OSError: busy"),
        "Exception in thread prefetch-0, retrying:\n" + crash("OSError: busy"),
        "Exception in thread prefetch-0:\n" + "waiting\n" * 25 + crash("OSError: busy"),
        "sample 3:\nI ran it.\n" + crash("KeyError: 1", thread="a"),
        "response: it printed this:\n" + crash("KeyError: 1", thread="a"),
        "response: see\n```\n" + crash("KeyError: 1", thread="a") + "```\n",
        'generated: "I ran it\n' + crash("KeyError: 1", "[rank0]: "),
        "--- sample 3 ---\nI ran it\n" + crash("KeyError: 1", thread="a"),
        crash("KeyError: 1", "> ", thread="a"),
    ],
    ids=lambda text: text[:30],
)
def test_a_logged_or_quoted_header_is_no_dead_thread(text):
    text, line_by_line = steps(1, 3) + text + steps(4, 9), LogAnalyzer()
    for line in text.splitlines(keepends=True):
        line_by_line.feed(line)
    assert ids(text) == diagnose(line_by_line) == []


@pytest.mark.parametrize(
    "before", ["sample: a cat sat.\n", "sample:\na cat\n" + steps(4, 4), "```\na cat\n```\n"]
)
def test_a_thread_can_die_after_a_sample(before):
    assert ids(before + crash("KeyError: 1", thread="a") + steps(5, 9)) == ["thread-died"]


@pytest.mark.parametrize("end", [steps(400, 400), "Training finished.\n"])
def test_a_thread_that_the_end_of_the_job_cut_off_is_a_warning(end):
    def severities(text):
        return [found["severity"] for found in findings(steps(1, 3) + text)]

    cut_off = crash("ConnectionResetError: [Errno 104]", thread="pin")
    assert severities(end + cut_off) == ["warning"]
    assert severities(cut_off) == severities(end + cut_off + steps(401, 403)) == ["error"]
    assert severities(end + crash("KeyError: 1", thread="saver")) == ["error"]


@pytest.mark.parametrize("error", [crash("KeyError: 1"), "ERROR cannot read the cache\n"])
def test_the_indented_rows_of_a_table_are_no_part_of_a_message(error):
    rows = "".join(f"    {n}/90     3.2G    0.41    0.73\n" for n in range(60))
    assert ids(error + rows) == []


def test_a_line_with_no_traceback_is_continued_for_only_a_few_lines():
    assert ids("ERROR cannot read:\n" + "  a file\n" * 8) == ["fatal-error"]
    assert ids("ERROR cannot read:\n" + "  a file\n" * 20) == []
