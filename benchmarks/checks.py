"""What `check` says of all of torch and transformers: `python -m benchmarks.checks`."""

import importlib.metadata
import importlib.util
import os
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

import dflashctl
from dflashctl.project.checks.faults import FaultsFound


def main() -> None:
    for package in ("torch", "transformers"):
        spec = importlib.util.find_spec(package)
        assert spec
        assert spec.origin
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
            root = Path(folder, "project")
            binary = shutil.ignore_patterns("*.so*", "__pycache__")
            shutil.copytree(Path(spec.origin).parent, root / package, ignore=binary)
            (root / "hosts.yaml").write_text("hosts: {here: }")
            print(package, importlib.metadata.version(package))
            time.sleep(2)  # a newer file is not cached
            report(dflashctl.connect(config=root / "hosts.yaml"))


def report(client: dflashctl.Client) -> None:
    for turn in ("first", "second"):
        began = time.perf_counter()
        try:
            result = client.check()
        except FaultsFound as refusal:
            for fault in refusal.faults:
                print(f"  REFUSED {fault['file']}:{fault['line']}: {fault['message']}")
            return
        print(f"  the {turn} check: {time.perf_counter() - began:.1f} s")
    kinds = dict(Counter(fault["id"] for fault in result["warnings"]))
    print(f"  {result['files']} files, {result['python_files']} Python; none refused; {kinds}")
    for fault in result["warnings"]:
        print(f"  {fault['file']}:{fault['line']}: {fault['message']}")


if __name__ == "__main__":
    main()
