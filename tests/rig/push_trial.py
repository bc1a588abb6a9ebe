"""A `push` for trials.py to break: no file is torn or replaced unasked, and a rerun finishes."""

import random
import shutil


class PushTrial:
    """Every other stage has --force, and a file on the host for it to replace."""

    def __init__(self, lab, cli, number, odd):
        self._cli, self._data = cli, lab.file("data")
        dice, source = random.Random(number), lab.folder / "upload"
        self._sent = {f"set/part/{n}": dice.randbytes(1000 * n) for n in range(4)}
        self._sent |= {"set/big": dice.randbytes(3_500_000), "set/same": b"same"}
        self._before = {"set/same": b"same", "set/only here": b"kept"}
        if odd:
            self._before["set/big"] = dice.randbytes(2_000_000)
        for folder, files in ((source, self._sent), (self._data, self._before)):
            shutil.rmtree(folder, ignore_errors=True)
            for name, content in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
        self._inodes = self._bystanders()
        self.arguments = ["push", str(source / "set"), *["--force"] * odd]

    def check_cut_short(self, result, restarted):
        found = _contents(self._data, "set/**/*")
        assert found.keys() >= self._before.keys(), "a file is gone"
        for name, content in found.items():
            assert content in (self._sent.get(name), self._before.get(name)), f"{name} is torn"
        assert self._bystanders() == self._inodes, "a file was replaced"
        if result.code == 0:
            self.check_finished()

    def run_again(self):
        self._cli.run(*self.arguments)

    def check_finished(self):
        found, wanted = _contents(self._data, "**/*"), self._before | self._sent
        assert not [name for name in found | wanted if found.get(name) != wanted.get(name)]
        assert [path.name for path in self._data.iterdir()] == ["set"]
        assert self._bystanders() == self._inodes, "a file was replaced"

    def _bystanders(self):
        return [(self._data / "set" / name).stat().st_ino for name in ("same", "only here")]


def _contents(folder, pattern):
    files = filter(lambda path: path.is_file(), folder.glob(pattern))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
