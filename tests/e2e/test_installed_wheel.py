"""From an empty folder to fetched results, with a wheel that is installed outside the checkout."""

import shutil

from tests.rig.kinds import in_container

TRAIN = "print('step=1/1 loss=0.5')\nopen('model.txt', 'a').write('trained\\n')\n"


@in_container
def test_from_init_to_a_rollback(lab, installed_wheel):
    lab.cli = [installed_wheel / "dflashctl"]
    shutil.rmtree(lab.project)
    lab.write("train.py", TRAIN)

    place = ["--ssh", "pve", "--container", "200", "--python", "/usr/bin/python3"]
    lab.run("init", *place, "--command", "python3 train.py")
    assert lab.run("doctor", "--json").json["fit"]
    good = lab.run("deploy", "--json").json["release"]
    lab.run("launch", "--tag", "tl")
    assert lab.run("watch").out == "step=1/1 loss=0.5\n"
    lab.run("pull", "model.txt")
    assert (lab.project / "outputs/tl/model.txt").read_text() == "trained\n"

    lab.write("train.py", "def broken(:")
    assert "train.py:1: " in lab.run("deploy", code=1).err
    lab.write("train.py", TRAIN.replace("print", "prnt"))
    assert "undefined name 'prnt'" in lab.run("deploy").err
    assert "NameError" in lab.run("launch", "--wait", code=1).out

    assert lab.run("rollback", "--json").json["release"] == good
    assert lab.run("launch", "--json").json["release"] == good
    lab.run("watch")
    lab.run("pull")
    assert (lab.project / "outputs/tl/model.txt").read_text() == "trained\ntrained\n"
