"""An `rm` for trials.py to break: a tag is whole or gone, and its record and all else stay."""

import os

from tests.rig.damage import files_in

PREFIX = "old"
_RECORDED = ("run", "state", "exit_code", "args", "metrics", "progress")


class RmTrial:
    """Two tags are removed, one of which has run twice. A third, with a longer name, is kept."""

    def __init__(self, lab, cli, number, odd):
        self._lab, self._cli, self._glob = lab, cli, f"{PREFIX}{number}-*"
        *self._tags, self._kept = (self._glob.replace("*", end) for end in ("a", "b", "a.kept"))
        lab.put("/root/outside/file", "outside")
        for tag in (self._tags[0], *self._tags, self._kept):
            flags = ["--tag", tag, "--session", PREFIX, "--gpus", "0"]
            cli.run("launch", *flags, "--", "steps:3", "exit:0")
            cli.run("wait", tag)
        for tag in self._tags:
            lab.put(f"runs/{tag}/out/deep/model", tag)
            lab.file(f"runs/{tag}/out/folder").symlink_to("/root/outside")
            lab.file(f"runs/{tag}/file").symlink_to("/root/outside/file")
            lab.file(f"runs/{tag}/sibling").symlink_to(f"../{self._kept}")
        self._whole = {tag: self._files(tag) for tag in (*self._tags, self._kept)}
        self._outside, self._records = files_in(lab.file("/root/outside")), self._recorded()
        self.arguments = ["rm", self._glob, "--keep", self._kept, "--force"]

    def check_cut_short(self, result, restarted):
        for tag in self._tags:
            removed = self._cli.run("status", "--json", "--tag", tag).json.get("removed", False)
            assert removed != os.path.lexists(self._lab.file(f"runs/{tag}"))
            assert removed or self._files(tag) == self._whole[tag], f"a part of {tag} is gone"
        self._check_the_rest()
        if result.code == 0:
            self.check_finished()

    def run_again(self):
        self._cli.run(*self.arguments)

    def check_finished(self):
        assert [self._files(tag) for tag in self._tags] == [{}, {}]
        assert [name for name in os.listdir(self._lab.file("runs")) if name[0] == "."] == []
        self._check_the_rest()

    def _check_the_rest(self):
        assert self._files(self._kept) == self._whole[self._kept]
        assert files_in(self._lab.file("/root/outside")) == self._outside
        assert self._recorded() == self._records

    def _files(self, tag):
        root = self._lab.file("")
        logs = [*root.glob(f"train_{tag}.log"), *root.glob(f"logs/train_{tag}.[0-9]*")]
        return files_in(root / "runs" / tag) | {log: log.read_text() for log in logs}

    def _recorded(self):
        listed = self._cli.run("runs", "--json", "--limit", "30").json["runs"]
        runs = [run for run in listed if run["tag"] in self._whole]
        assert [run["progress"]["step"] for run in runs] == [3] * 4
        curves = self._cli.run("plot", "--json", *self._whole).json
        return [[run[key] for key in _RECORDED] for run in runs], curves
