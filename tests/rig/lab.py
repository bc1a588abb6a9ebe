"""A project, one kind of host for it, and the real CLI between them."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import yaml

from tests.rig.proxmox import CONTAINER, STAND_INS, SYSTEM_PATH, Proxmox
from tests.rig.systemd import ALICE, SystemdProxmox
from tests.rig.terminal import Terminal
from tests.rig.waiting import wait_for

KINDS = {
    "local": {},
    "ssh-openssh": {"ssh": "pve", "transport": "openssh"},
    "ssh-fabric": {"ssh": "pve", "transport": "fabric"},
    "container-openssh": {"ssh": "pve", "transport": "openssh", "container": CONTAINER},
    "container-fabric": {"ssh": "pve", "transport": "fabric", "container": CONTAINER},
    "container-here": {"container": CONTAINER},
}
# The same settings reach another sort of container.
KINDS["container-privileged"] = KINDS["container-systemd"] = KINDS["container-openssh"]
KINDS["container-systemd-fabric"] = KINDS["container-fabric"]
# The container with systemd as a plain ssh host, where we are alice and not root.
KINDS["ssh-systemd"] = {"ssh": "trainbox", "transport": "openssh"}
CLI = [sys.executable, "-m", "dflashctl"]
_JOB = Path(__file__).with_name("job.py")


class Result:
    def __init__(self, code, out, err):
        self.code, self.out, self.err = code, out, err

    @property
    def json(self):
        return json.loads(self.out)


class Background:
    """A command that still runs. Its output goes to files, to be read at any time."""

    def __init__(self, argv, folder, stdin=subprocess.DEVNULL, **options):
        self._out, self._err = (folder / f"{os.urandom(4).hex()}.{n}" for n in ("out", "err"))
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.process = subprocess.Popen(
                argv,
                stdin=stdin,
                stdout=out,
                stderr=err,
                start_new_session=True,
                **options,
            )

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def printed(self):
        """How many bytes."""
        return self._out.stat().st_size

    def signal(self, number):
        """To its whole process group, as a terminal sends Ctrl-C."""
        os.killpg(self.process.pid, number)

    def finish(self, code=0):
        result = Result(self.process.wait(300), self.out, self.err)
        assert code in (result.code, None), f"exit {result.code}\n{result.out}\n{result.err}"
        return result


class Lab:
    def __init__(self, kind, folder):
        self.folder = folder
        self.cli = CLI
        self.project = folder / "project"
        for name in ("project", "bin", "tmp", "home"):
            (folder / name).mkdir()
        shutil.copy(STAND_INS / "nvidia-smi", folder / "bin")
        self.set_gpus()
        self._as_alice = kind == "ssh-systemd"
        self.in_container = "container" in KINDS[kind] or self._as_alice
        if "systemd" in kind:
            self.pve = SystemdProxmox(folder)
        else:
            self.pve = None if kind == "local" else Proxmox(folder, "privileged" in kind)
        self.home = self.pve.home if self.pve else folder / "home"
        self.env = {
            "PATH": self.pve.path if self.pve else f"{folder}/bin:{os.environ['PATH']}",
            "HOME": str(self.home),
            "LANG": "C.UTF-8",
            "SHELL": "/bin/bash",
            "TMPDIR": str(folder / "tmp"),
            "TMUX_TMPDIR": str(folder),
        }
        if self._as_alice:
            self.workspace, self.scratch = "/home/alice/dflashctl/project", "/home/alice"
        elif self.in_container:
            self.workspace, self.scratch = "/workspace", "/root"
        else:
            self.workspace = (
                f"{self.home}/dflashctl/project" if self.pve else f"{self.project}/.dflashctl"
            )
            self.scratch = str(self.home)
        self.settings = {**KINDS[kind], "command": "python3 job.py", "exclude": ["hosts.yaml"]}
        self.configure()
        shutil.copy(_JOB, self.project)

    def close(self):
        if self.pve:
            self.pve.close()
            return
        # Everything that this test started has its TMUX_TMPDIR, or works in its folder.
        mark = f"TMUX_TMPDIR={self.folder}\0".encode()
        for file in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if (
                    mark in file.read_bytes()
                    or self.folder in file.with_name("cwd").readlink().parents
                ):
                    os.kill(int(file.parent.name), signal.SIGKILL)

    def configure(self, **settings):
        self.settings |= settings
        self.write("hosts.yaml", yaml.safe_dump({"hosts": {"lab": self.settings}}))

    def write(self, name, text, mode=0o644):
        return _write(self.project / name, text, mode)

    def set_gpus(self, **scenario):
        _write(self.folder / "bin/next.json", json.dumps(scenario), 0o644).replace(
            self.folder / "bin/gpus.json"
        )

    def _laptop(self, argv):
        return [*(self.pve.on_host(self.project) if self.pve else []), *argv]

    def start(self, *arguments, **options):
        argv = self._laptop([*self.cli, *arguments])
        return Background(argv, self.folder, cwd=self.project, env=self.env, **options)

    def pipe(self, *arguments, input=b""):
        """With bytes in and out."""
        argv = self._laptop([*self.cli, *arguments])
        return subprocess.run(
            argv, input=input, capture_output=True, cwd=self.project, env=self.env
        )

    def run(self, *arguments, code=0):
        return self.start(*arguments).finish(code)

    def terminal(self, *arguments, columns=100, program=CLI):
        # nsenter leads the session, so it must outlive a Ctrl-C as a shell does. If it died, the
        # kernel would hang up on the command.
        command = self._laptop(["env", "--default-signal", *program, *arguments])
        return Terminal(["env", "--ignore-signal=INT", *command], self.project, self.env, columns)

    def launch(self, *job_arguments, tag="tl", flags=(), code=0):
        """Deploy and launch job.py, with its instructions."""
        return self.run("launch", "--deploy", "--tag", tag, *flags, "--", *job_arguments, code=code)

    def status(self, *arguments):
        return self.run("status", "--json", *arguments, code=None).json

    def wait_for_state(self, state, tag="tl", seconds=60):
        return wait_for(lambda: (s := self.status("--tag", tag))["state"] == state and s, seconds)

    def sh(self, script, check=True):
        """Run a script where the jobs run, as a person would by hand."""
        if self._as_alice:
            prefix, script = [*self.pve.on_host(), "ssh", "trainbox"], shlex.quote(script)
        elif self.in_container:
            prefix = self.pve.in_container()
        else:
            prefix = self.pve.on_host() if self.pve else []
        env = {**self.env, "PATH": f"{self.env['PATH']}:{SYSTEM_PATH}"}
        return (
            Background([*prefix, "bash", "-c", script], self.folder, env=env)
            .finish(0 if check else None)
            .out
        )

    def file(self, path):
        """The host's file at this path, which may start at the workspace."""
        path = Path(self.workspace, path)
        return self.pve.rootfs / path.relative_to("/") if self.in_container else path

    def put(self, path, text, mode=0o644):
        file = self.file(path)
        new = [made for made in (file, *file.parents) if not made.exists()]
        _write(file, text, mode)
        for made in new if self._as_alice else []:
            os.chown(made, ALICE, ALICE)
        return file

    def log(self, tag="tl"):
        file = self.file(f"train_{tag}.log")
        return file.read_text() if file.exists() else ""

    def wait_for_log(self, text, tag="tl"):
        wait_for(lambda: text in self.log(tag))

    def pids(self, tag="tl"):
        """Those that job.py printed."""
        return [line.split()[1] for line in self.log(tag).splitlines() if line.startswith("pid ")]

    def alive(self, pid):
        state = self.sh(f"cut -d' ' -f3 /proc/{pid}/stat", check=False).strip()
        return state not in ("", "Z")

    def release_job(self, tag="tl"):
        """Let job.py past its next `hold`."""
        go = self.file(f"runs/{tag}/go")
        go.parent.mkdir(parents=True, exist_ok=True)
        go.touch()  # in one step, since the job removes it at once


def _write(path, text, mode):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    path.chmod(mode)
    return path
