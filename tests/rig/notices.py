"""A `notify` command that keeps what it is told, and a reader of that."""

import json

from tests.rig.waiting import wait_for

RECORD = "cat >> ../../notices"


def notices(lab, count=0):
    """All so far, once there are at least this many."""

    def read():
        file = lab.file("notices")
        return file.read_text().split("\n")[:-1] if file.exists() else []

    wait_for(lambda: len(read()) >= count)
    return [json.loads(line) for line in read()]


def kinds(status):
    return [found["id"] for found in status["findings"]]
