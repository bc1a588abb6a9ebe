"""Wheels and a conda channel for the real pip, uv and micromamba to install from, offline."""

import hashlib
import io
import json
import tarfile
import zipfile
from pathlib import Path


def write_wheel(folder, name, version="1.0", scripts=()):
    """A wheel with one module, which prints its name and version, and these programs."""
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{name}-{version}"
    files = {
        f"{name}.py": f"print('{name} {version}')",
        f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}",
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
    }
    programs = {f"{stem}.data/scripts/{Path(script).name}": script for script in scripts}
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join(f"{path},,\n" for path in (*files, *programs))
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
        for path, script in programs.items():
            wheel.write(script, path)


def write_channel(folder, *packages):
    """A channel with these (name, version) packages, each a program that prints both.

    Its `python` is the system's, which a pyvenv.cfg gives the environment as its prefix.
    """
    contents = {(name, v): {f"bin/{name}": f"#!/bin/sh\necho {name} {v}\n"} for name, v in packages}
    contents["pip", "1"] = {"share/pip": ""}  # conda adds it to every Python
    contents["python", "3.11"] = {
        "bin/python": '#!/bin/bash\nexec -a "$0" /usr/bin/python3 "$@"\n',
        "pyvenv.cfg": "home = /usr/bin\ninclude-system-site-packages = false\n",
    }
    (folder / "noarch").mkdir(parents=True, exist_ok=True)
    records = {}
    for (name, version), files in contents.items():
        index = {"name": name, "version": version, "build": "0", "build_number": 0, "depends": []}
        index["subdir"] = "noarch"
        info = {"info/index.json": json.dumps(index), "info/files": "\n".join(files)}
        file = folder / f"noarch/{name}-{version}-0.tar.bz2"
        with tarfile.open(file, "w:bz2") as archive:
            for path, text in (info | files).items():
                entry = tarfile.TarInfo(path)
                entry.size, entry.mode = len(text), 0o755
                archive.addfile(entry, io.BytesIO(text.encode()))
        data = file.read_bytes()
        records[file.name] = index | {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    (folder / "noarch/repodata.json").write_text(json.dumps({"packages": records}))
