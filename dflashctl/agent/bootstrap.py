"""The first code that the host's Python reads from stdin. It loads the agent from what follows.

The agent stays in memory, so `status` and `stop` work on a full disk and `gpus` leaves no trace.
This file has to parse on a Python that is too old, in order to say so.
"""

import marshal
import os
import sys
import zipimport
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

# The markers that this prints on stderr when the agent cannot run here.
TOO_OLD, NOT_LINUX = "dflashctl-python-too-old ", "dflashctl-not-linux"


class Importer:
    """Import the agent's modules, and cache their bytecode in the workspace if there is one.

    Compiling would double the time of `status`. A cache that cannot be read or written is ignored.
    """

    def __init__(self, workspace: str, version: str) -> None:
        self._path = ""
        self._codes = dict[str, CodeType]()
        self._changed = False
        private = os.path.join(os.path.expanduser("~"), os.path.expanduser(workspace), ".dflashctl")
        with suppress(OSError, ValueError, EOFError, TypeError):
            # Trust only a private folder, and hold it by a descriptor so it cannot be swapped.
            descriptor = os.open(private, os.O_RDONLY | os.O_DIRECTORY)
            info = os.fstat(descriptor)
            if info.st_uid == os.getuid() and not info.st_mode & 0o077:
                self._path = f"/proc/self/fd/{descriptor}/bytecode/{version}.{sys.hexversion:x}"
                with open(self._path, "rb") as file:
                    self._codes.update(marshal.loads(file.read()))

    def save(self) -> None:
        if self._path and self._changed:
            draft = f"{self._path}.{os.getpid()}"
            with suppress(OSError):
                os.makedirs(os.path.dirname(draft), exist_ok=True)
                with open(draft, "wb") as file:
                    file.write(marshal.dumps(self._codes))
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(draft, self._path)
            with suppress(OSError):
                os.unlink(draft)

    def find_spec(self, name: str, path: "list[str] | None", _: object) -> "ModuleSpec | None":
        if not path or not name.startswith("dflashctl_agent."):
            return None
        if name not in self._codes:
            archive = zipimport.zipimporter(path[0])
            if archive.is_package(name):
                return None
            file = f"{path[0]}/{name.rpartition('.')[2]}.py"
            self._codes[name] = compile(archive.get_source(name) or "", file, "exec")
            self._changed = True
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(self._codes[module.__name__], vars(module))


def load() -> None:
    if sys.hexversion < 0x03090000:
        sys.exit(TOO_OLD + sys.version.split()[0])
    if not os.path.isdir("/proc/self/fd"):
        sys.exit(NOT_LINUX)
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("dflashctl-agent")
    else:
        import tempfile

        descriptor, name = tempfile.mkstemp()
        os.unlink(name)
    size, version, workspace = sys.stdin.buffer.readline().decode().split()
    with open(descriptor, "wb", closefd=False) as archive:
        archive.write(sys.stdin.buffer.read(int(size)))
    sys.path.insert(0, "/proc/self/fd/" + str(descriptor))
    importer = Importer(os.fsdecode(bytes.fromhex(workspace)), version)
    sys.meta_path.insert(0, importer)  # type: ignore[arg-type]
    __import__("dflashctl_agent.server", fromlist=["serve"]).serve()
    importer.save()
    os._exit(0)  # skip the interpreter's slow shutdown


if __name__ == "__main__":
    load()
