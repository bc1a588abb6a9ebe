"""Run pip, uv and conda for `setup`, and explain their failures."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..common.errors import HostError
from ..common.host_facts import ToolInput
from ..common.text import clean_bytes

_PIP = ("-m", "pip", "install", "--no-input", "--disable-pip-version-check", "--no-cache-dir")
_NO_BAR = ("--progress-bar", "off")
_ERROR = re.compile(r"error|critical|\w+(Error|NotFound|Channel):", re.IGNORECASE)
_GET_PYTHON = (
    "install the Python that the project asks for on the host, or name another as UV_PYTHON "
    "under `env` in hosts.yaml"
)
_HINTS = {
    "No space left on device": "free some space, and run setup again. pip unpacks in /tmp, "
    "unless `env` in hosts.yaml sets TMPDIR",
    "ResolutionImpossible": "the requirements contradict each other: loosen one that pip names",
    "Retrying (Retry": "the host does not reach the package index: check its network, or set "
    "PIP_INDEX_URL or https_proxy under `env` in hosts.yaml",
    "No matching distribution": "check that name and version, and that the index has it for "
    "this version of Python",
    "incompatible with the project's Python": "point `python` in hosts.yaml at a new folder that "
    "ends in /bin/python, where uv makes an environment with a Python that fits",
    "Could not solve for environment": "check the names, versions and channels in environment.yml",
    "python-build-standalone": _GET_PYTHON,
    "No interpreter found": _GET_PYTHON,
}
_STALE = (
    "if pyproject.toml has changed, run `uv lock` and then setup again\n"
    "a lock made with another index needs UV_DEFAULT_INDEX under `env` in hosts.yaml, and "
    "UV_FROZEN=1 there skips this check"
)


class Installers:
    """The programs that create and fill the environment of one interpreter."""

    def __init__(self, python: Path, env: dict[str, str], tell: Callable[[str], None]) -> None:
        self._python, self._tell = python, tell
        # With a PYTHONPATH, pip would count what lies there as installed.
        self._env = {name: value for name, value in env.items() if name != "PYTHONPATH"}

    def venv(self, prefix: Path, base: Path) -> None:
        self._run("venv", [str(base), "-I", "-m", "venv", "--without-pip", str(prefix)])
        self.add_pip()

    def add_pip(self) -> None:
        self._run("ensurepip", [str(self._python), "-I", "-m", "ensurepip", "--default-pip"])

    def pip(self, requirements: list[str], constraints: list[str]) -> None:
        argv = [str(self._python), *_PIP, *_NO_BAR]
        with _scratch({}) as folder:
            for flag, lines in (("-r", requirements), ("-c", constraints)):
                if lines:
                    file = folder / ("requirements.txt" if flag == "-r" else "constraints.txt")
                    file.write_text("\n".join(lines) + "\n", "utf-8-sig")
                    argv += [flag, str(file)]
            self._run("pip", argv)

    def uv(self, uv: str | None, tool: ToolInput, prefix: Path, base: Path) -> None:
        """Install what the lock pins, and remove nothing else. With no `uv`, `base` fetches it."""
        exists, version = self._python.exists(), self._python.name.removeprefix("python")
        python = [f"--python={self._python if exists else version}"]
        if not exists and "." not in version:
            python = []  # uv chooses the one that the project asks for
        env = {**self._env, "UV_PROJECT_ENVIRONMENT": str(prefix), "UV_NO_PROGRESS": "1"}
        env.pop("UV_LOCKED", None)  # it would contradict --frozen
        with _scratch(tool["files"]) as top, _scratch({}) as spare:
            folder = top / tool["folder"]
            if not uv:
                self._run("venv", [str(base), "-I", "-m", "venv", str(spare)])
                self._run("pip", [f"{spare}/bin/python", *_PIP, *_NO_BAR, "uv"])
                uv = f"{spare}/bin/uv"
            if tool["check"] and env.get("UV_FROZEN", "").lower() not in ("1", "true"):
                check = [uv, "lock", "--check", *python]
                self._run("the check of uv.lock", check, folder, env, _STALE)
            sync = [uv, "sync", "--frozen", "--inexact", *python, *tool["arguments"]]
            if exists and _would_replace(sync, folder, env):
                raise HostError(
                    f"uv would delete {prefix} and make it again, as when its Python has changed",
                    "setup deletes nothing: move it away, or point `python` at a new folder",
                )
            self._run("uv", sync, folder, env)

    def conda(self, conda: Path, tool: ToolInput, prefix: Path) -> None:
        """Update even a new environment, since `env create` may delete what is there."""
        (prefix / "conda-meta").mkdir(exist_ok=True)
        (prefix / "conda-meta/history").open("a").close()  # it marks a folder as an environment
        env = {**self._env, "CONDA_ALWAYS_YES": "true", "MAMBA_ALWAYS_YES": "true"}
        argv = [str(conda), "env", "update", "--prefix", str(prefix), "--file", *tool["files"]]
        with _scratch(tool["files"]) as folder:
            self._run(conda.name, argv, folder, env)

    def _run(
        self,
        name: str,
        argv: list[str],
        folder: Path = Path(os.sep),
        env: dict[str, str] | None = None,
        hint: str = "correct what it reports, and run setup again",
    ) -> None:
        last: deque[str] = deque(maxlen=60)
        self._tell(f"$ {shlex.join(argv)}")
        with subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=env or self._env,
            cwd=folder,
            start_new_session=True,
        ) as child:
            for data in child.stdout or ():
                if line := clean_bytes(data).rstrip():
                    last.append(line)
                    self._tell(line)
        if child.returncode != 0:
            errors = [line for line in last if _ERROR.match(line)] or list(last)[-1:]
            hints = (said for text, said in _HINTS.items() if any(text in line for line in last))
            raise HostError(
                f"{name} failed with exit code {child.returncode}: {' '.join(errors[-2:])}",
                next(hints, hint),
            )


def _would_replace(sync: list[str], folder: Path, env: dict[str, str]) -> bool:
    done = subprocess.run(
        [*sync, "--dry-run"], stdin=subprocess.DEVNULL, capture_output=True, cwd=folder, env=env
    )
    return b"Would replace" in done.stderr


@contextmanager
def _scratch(files: dict[str, str]) -> Iterator[Path]:
    """Yield a private folder with these files. On a command line, a URL could show a password."""
    with tempfile.TemporaryDirectory(prefix="dflashctl-") as folder:
        for name, text in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text, "utf-8")
        yield Path(folder)
