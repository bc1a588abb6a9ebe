"""The bundle: the contents that a host lacks, end to end in one gzip stream.

It holds no names, modes or owners. Those come from the manifest.
"""

import gzip
import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dflashctl.agent.errors import CheckFailed
from dflashctl.agent.manifest import Manifest
from dflashctl.agent.storage import CHUNK


@contextmanager
def packed(root: Path, files: Manifest, paths: list[str]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="dflashctl-") as folder:
        bundle = Path(folder, "bundle")
        try:
            with gzip.open(bundle, "wb", compresslevel=1) as output:
                for path in paths:
                    digest = hashlib.sha256()
                    with (root / path).open("rb") as file:
                        while chunk := file.read(CHUNK):
                            digest.update(chunk)
                            output.write(chunk)
                    if digest.hexdigest() != files[path]["sha256"]:
                        raise CheckFailed(f"{path} changed during the deploy", "deploy again")
        except OSError as error:
            raise CheckFailed(
                f"cannot pack {error.filename or bundle}: {error.strerror}",
                "deploy again; if this machine's temporary folder is full, set TMPDIR",
            ) from None
        yield bundle
