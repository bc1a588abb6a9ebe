"""A live run with two launches queued behind it, which the trials must never lose or reorder."""

from tests.rig.waiting import wait_for


class QueueLine:
    """`tags` are the run's and then the queue's, in order. Each job lasts until `advance`."""

    def __init__(self, lab, cli):
        self._lab, self._cli = lab, cli
        self.tags, self._finished, self._releases = [], [], {}
        for _ in range(3):
            self._enqueue()
        self.wait_until_running()

    def starts(self):
        """How many times the job of each tag has started, by all of its logs."""
        return {tag: self._starts(tag) for tag in [*self._finished[-2:], *self.tags]}

    def check(self, *states):
        """Each tag's latest launch has its state, and still the release that it was given."""
        listed = self._cli.run("runs", "--json", "--limit", "100").json["runs"]
        live = [run["tag"] for run in listed if run["state"] in ("running", "queued")]
        assert len(live) == len(set(live)), f"launched twice: {live}"
        latest = {run["tag"]: run for run in reversed(listed)}
        found = [latest[tag]["state"] for tag in self.tags]
        assert found == [*states], f"{self.tags} are {found}"
        for tag in self.tags:
            assert latest[tag]["release"] == self._releases[tag]
            assert self._lab.file(f".dflashctl/releases/{self._releases[tag]}.json").exists()

    def wait_until_running(self):
        self._lab.wait_for_log(f"this is {self.tags[0]}.", self.tags[0])

    def check_it_saved(self):
        """In a shutdown the job gets one SIGTERM, and the time to act on it."""
        said = self._lab.log(self.tags[0]).splitlines()
        assert said.count("saving") == 1, said
        checkpoint = self._lab.file(f"runs/{self.tags[0]}/checkpoint")
        assert checkpoint.read_text() == "saved"
        checkpoint.unlink()

    def advance(self):
        """Let the run finish, see that the right launch follows, and queue another."""
        self._finished.append(self.tags.pop(0))
        self._lab.release_job(self._finished[-1])
        self._enqueue()
        wait_for(lambda: any(map(self._starts, self.tags)))
        assert list(map(self._starts, self.tags)) == [1, 0, 0], "the queue changed its order"
        self.wait_until_running()

    def _enqueue(self):
        self.tags.append(tag := f"q{len(self._releases) + 1}")
        flags = ["--tag", tag, "--session", "line", "--gpus", "3", "--after", "--json"]
        job = ["checkpoint", f"say:this is {tag}.", "hold", "exit:0"]
        self._releases[tag] = self._cli.run("launch", *flags, "--", *job).json["release"]

    def _starts(self, tag):
        root = self._lab.file("")
        logs = [*root.glob(f"train_{tag}.log"), *root.glob(f"logs/train_{tag}.*")]
        # A launch that is cut short may leave one log under two names.
        distinct = {log.stat().st_ino: log for log in logs}.values()
        return sum(line.startswith("pid ") for log in distinct for line in log.open())
