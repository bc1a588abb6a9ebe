"""Input past a limit of docs/limits.md is refused, under a cap on memory and on CPU time."""

import os
import resource

import pytest


def refusal(lab, *arguments, code):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (500_000_000,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    result = lab.start(*arguments, preexec_fn=cap).finish(code)
    assert "Traceback" not in result.err
    return result.out + result.err


def sparse(path, size):
    path.touch()
    os.truncate(path, size)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(15))
MANY = [f"h{number}" for number in range(129)]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (BOMB, "over 100,000 values"),
        ("a: " + "[" * 400_000, "nested too deeply"),
        ("a: &a [*a]", "20 levels"),
        (f"hosts: { {name: {} for name in MANY} }\ngroups: {{all: {MANY}}}", "1 to 128 hosts"),
        ("hosts: {a: {stop_timeout: 1e99}}", "stop_timeout"),
    ],
    ids=["aliases", "brackets", "cycle", "members", "duration"],
)
def test_hosts_yaml(lab, text, said):
    lab.write("hosts.yaml", text)
    assert said in refusal(lab, "check", code=2)


def test_a_huge_file_as_hosts_yaml_requirements_or_release(lab):
    sparse(lab.project / "huge", 51_000_000_000)
    assert "over 1,000,000 bytes" in refusal(lab, "check", "--config", "huge", code=2)
    assert "over 10,000,000" in refusal(lab, "setup", "--dry-run", "--from", "huge", code=2)
    assert "at most 50" in refusal(lab, "deploy", "huge", code=1)


def test_too_many_files(lab):
    for number in range(100_001):
        os.mknod(lab.project / str(number))
    assert "at most 100,000 files" in refusal(lab, "deploy", code=1)


def test_a_line_without_end_is_read_in_pieces(lab):
    sparse(log := lab.project / "log", 600_000_000)
    with log.open("a") as file:
        file.write("\ntorch.OutOfMemoryError: CUDA out of memory.\n")
    assert "cuda-oom" in refusal(lab, "diagnose", "log", code=1)
