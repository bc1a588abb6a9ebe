"""The bundle: the contents that a host lacks, end to end, in frames of about a megabyte.

It holds no names, modes or owners. Those come from the manifest.
"""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from dflashctl.agent.common.errors import CheckFailed
from dflashctl.agent.common.hashing import CHUNK
from dflashctl.agent.common.manifest import Manifest
from dflashctl.agent.common.protocol import data_frame


def frames(root: Path, files: Manifest, paths: list[str]) -> Iterator[bytes]:
    """Yield the bundle's frames. Small files share a frame, where they compress better."""
    pending = bytearray()
    for path in paths:
        for chunk in _chunks(root, path, files):
            pending += chunk
            if len(pending) >= CHUNK:
                yield data_frame(bytes(pending))
                pending.clear()
    if pending:
        yield data_frame(bytes(pending))
    yield data_frame(b"")


@contextmanager
def saved(bundle: Iterable[bytes]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="dflashctl-") as folder:
        path = Path(folder, "bundle")
        try:
            with path.open("wb") as file:
                file.writelines(bundle)
        except OSError as error:
            raise CheckFailed(
                f"cannot write {path}: {error.strerror}",
                "if this machine's temporary folder is full, set TMPDIR, or `transfer: stream`",
            ) from None
        yield path


def _chunks(root: Path, path: str, files: Manifest) -> Iterator[bytes]:
    digest = hashlib.sha256()
    try:
        with (root / path).open("rb") as file:
            while chunk := file.read(CHUNK):
                digest.update(chunk)
                yield chunk
    except OSError as error:
        raise CheckFailed(f"cannot pack {path}: {error.strerror}", "deploy again") from None
    if digest.hexdigest() != files[path]["sha256"]:
        raise CheckFailed(f"{path} changed during the deploy", "deploy again")
