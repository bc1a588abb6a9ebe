"""Mistakes in the code or the command that a launch names."""

import re


def test_an_import_that_the_job_lacks_is_a_warning_at_launch(lab):
    lab.write("start.sh", "python3 -m app\n")
    lab.write("app/__main__.py", "import json\nfrom . import model\n")
    lab.write(
        "app/model.py",
        "import job\nimport no_such_package\n"
        "try:\n    import an_option\nexcept ImportError:\n    pass\n",
    )
    lab.write("unused.py", "import never_reached\n")
    lab.configure(command="bash start.sh")
    [warning] = re.findall("warning: .*", lab.launch().err)
    assert warning.startswith("warning: app/model.py:2 imports no_such_package, which is neither")
    assert lab.status()["state"] == "running"


def test_syntax_too_new_for_the_jobs_python_is_a_warning(lab, oldest_python):
    lab.write("new.py", "x = 1\nmatch x:\n    case 1: pass\n")
    lab.configure(python=oldest_python, command="python3 new.py")
    assert "warning: new.py:2: the job's Python 3.9 refuses it" in lab.run("deploy").err
    assert "new.py:2: the job's Python 3.9" in lab.run("launch", "--tag", "tl", code=1).err


def test_crlf_in_the_first_line_of_a_python_script_is_named(lab):
    lab.write("run.py", "#!/usr/bin/env python3\r\nprint(1)\r\n", 0o755)
    lab.configure(command="./run.py")
    assert "CRLF" in lab.launch(flags=["--json"], code=1).json["findings"][0]["advice"]


def test_no_break_spaces_are_named(lab):
    lab.configure(command="python3\xa0job.py")
    assert "no-break" in lab.launch(flags=["--json"], code=1).json["findings"][0]["advice"]
    lab.write("hosts.yaml", "default:\xa0lab\nhosts: {lab: }\n")
    assert "no-break" in lab.run("check", code=2).err
