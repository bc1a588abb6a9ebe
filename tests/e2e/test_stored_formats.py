"""format-1-project/ is a project and its workspace as dflashctl at commit 58d85d1 left them.

It had launched the versions 1 and 2 as the tag tl, and then deployed version 3.
"""

import shutil
from pathlib import Path

from dflashctl import connect

STORED = Path(__file__).with_name("format-1-project")


def test_its_hosts_yaml_opens():
    settings = connect("lab", STORED / "hosts.yaml").config.settings
    assert (settings.container, settings.stop_timeout, settings.env["LEVEL"]) == (200, 90, "010")


def test_its_releases_runs_logs_and_outputs_open_and_work_on(lab):
    shutil.copytree(STORED, lab.project, dirs_exist_ok=True)
    (lab.project / "workspace").rename(lab.workspace)
    lab.file("private").rename(lab.file(".dflashctl"))

    releases = lab.run("releases", "--json").json["releases"]
    assert [(one["current"], one["tags"], one["git"]) for one in releases] == [
        (True, [], None),
        (False, ["tl"], None),
        (False, ["tl"], None),
    ]
    runs = lab.run("runs", "--json").json["runs"]
    assert [(run["state"], run["progress"]["loss"]) for run in runs] == [("succeeded", 2.5)] * 2
    assert "first" in Path(runs[1]["log"]).read_text()
    assert lab.run("deploy", "--json").json["bytes_sent"] == 0
    assert lab.run("rollback", "--json").json["release"] == runs[0]["release"]

    again = lab.run("launch", "--from", "1", "--wait")

    assert "differed" not in again.err
    assert lab.log() == "step=1 loss=2.5 first\n"
    assert lab.run("pull", "--json").json["fetched"] == ["model.txt"]
    assert (lab.project / "outputs/tl/model.txt").read_text() == "1\n2\n1\n"
