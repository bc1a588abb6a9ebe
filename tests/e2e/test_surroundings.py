"""A job finds the same surroundings, by whichever route it was started."""

import json
import resource
import sys

from tests.rig.kinds import in_container, on, under_systemd
from tests.rig.waiting import wait_for

DUMP = """
import json, locale, os, re, resource, sys
locale.setlocale(locale.LC_ALL, "")
status = dict(re.findall(r"(\\w+):\\s*(.*)", open("/proc/self/status").read()))
print(json.dumps({
    **{name: status[name] for name in ("Umask", "SigBlk", "SigIgn", "Cpus_allowed_list")},
    **{name: resource.getrlimit(n) for name, n in vars(resource).items() if "RLIMIT_" in name},
    "nice": os.nice(0),
    "encoding": locale.nl_langinfo(locale.CODESET),
    "files": [n for n in range(99) if os.path.exists(f"/dev/fd/{n}") and os.get_inheritable(n)],
    # The rest belongs to the run, or is set by the bash around its command.
    **{name: value for name, value in os.environ.items() if not re.match(
        "DFLASHCTL_|PYTHONPATH|TORCH_ELASTIC|(PWD|SHLVL|_)$", name)},
}))
"""
# Runs its arguments with ignored and blocked signals, as nohup and some services leave them.
DEAF = (
    "import os, signal as s, sys; s.signal(s.SIGQUIT, s.SIG_IGN); s.signal(s.SIGUSR2, s.SIG_IGN); "
    "s.pthread_sigmask(s.SIG_BLOCK, [s.SIGALRM, s.SIGUSR1]); os.execvp(sys.argv[1], sys.argv[1:])"
)
INSTALL_THE_UNIT = """
import dflashctl
client = dflashctl.connect()
client.apply_setup(client.plan_setup(environment=False) | {"steps": ["boot-unit"]})
"""


def launched(lab, tag, *flags):
    lab.run("launch", "--tag", tag, *flags)
    return dump_of(lab, tag)


def dump_of(lab, tag):
    return json.loads(wait_for(lambda: lab.log(tag).endswith("\n") and lab.log(tag)))


def start_server(lab, how):
    lab.sh("tmux kill-server", check=False)
    wait_for(lambda: not lab.sh("tmux ls", check=False))
    lab.sh(f"{how} python3 -c '{DEAF}' tmux new -d -s mine 'sleep 600'")


@in_container
def test_every_route_gives_the_job_the_same_surroundings(lab):
    lab.write("dump.py", DUMP)
    lab.configure(command="python3 dump.py")
    lab.run("deploy")
    dumps = {"first": launched(lab, "first")}

    lab.env |= {"LANG": "xx_XX.UTF-8", "LC_TIME": "yy_YY", "TERM": "vt100"}
    dumps["another locale"] = launched(lab, "locale")
    dumps["exec"] = json.loads(lab.run("exec", "--", "python3", "dump.py").out)
    shell = lab.terminal("shell")
    shell.type("ulimit -Sn > limit; echo $LANG >> limit; exit\r")
    shell.finish()

    start_server(lab, "umask 077; ulimit -Sn 256 -Ss 4096 -St 9999; LEAK=1 taskset -c 0")
    dumps["a running server"] = launched(lab, "server")
    lab.run("stop")
    lab.sh("tmux new -d -s train 'sleep 600'")
    lab.run("launch", "--after", "--tag", "queued")
    lab.sh("tmux kill-session -t =train:")
    dumps["queued"] = dump_of(lab, "queued")
    start_server(lab, "ulimit -n 256; nice")
    dumps["a confined server"] = launched(lab, "confined")
    lab.configure(transport="fabric")
    dumps["fabric"] = launched(lab, "fabric")

    first = dumps["first"]
    differences = {
        (route, key): (first.get(key), dump.get(key))
        for route, dump in dumps.items()
        for key in first | dump
        if first.get(key) != dump.get(key)
    }
    assert list(differences) == [("exec", "SigBlk"), ("exec", "SigIgn")]
    for key in ("SigIgn", "SigBlk"):
        assert [int(mask, 16) & 1 for mask in differences["exec", key]] == [1, 0]  # SIGHUP
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    files = min(hard, 2**20)
    assert (first["RLIMIT_NOFILE"], first["encoding"]) == ([files, hard], "UTF-8")
    assert lab.file("runs/locale/limit").read_text() == f"{files}\nC.UTF-8\n"


@on("ssh-openssh")
def test_a_plain_ssh_host_and_a_bare_environment_give_the_same_job_too(lab):
    lab.write("dump.py", DUMP)
    lab.configure(command="python3 dump.py")
    lab.env["LC_ALL"] = "xx_XX.UTF-8"
    over_ssh = launched(lab, "ssh", "--deploy")

    del lab.settings["ssh"], lab.settings["transport"]
    lab.configure(workspace=lab.workspace)
    kept = [
        f"{name}={over_ssh[name]}"
        for name in ("HOME", "PATH", "TMPDIR", "TMUX_TMPDIR")
        if name in over_ssh
    ]
    lab.cli = ["env", "-i", *kept, "INVOCATION_ID=1", "python3", "-c", DEAF, *lab.cli]
    bare = launched(lab, "bare")

    assert {**bare, "PATH": None} == {**over_ssh, "PATH": None}


@under_systemd
def test_a_run_that_is_resumed_at_boot_gets_the_same_surroundings(lab):
    lab.write("dump.py", DUMP)
    lab.configure(command="python3 dump.py | tee -a dumps; sleep 600", on_reboot="resume")
    cli, lab.cli = lab.cli, [sys.executable, "-c", INSTALL_THE_UNIT]
    lab.run()
    lab.cli = cli
    before = launched(lab, "tl", "--deploy")
    lab.pve.reboot_container()

    dumps = lab.file("runs/tl/dumps")
    wait_for(lambda: dumps.read_text().count("\n") == 2)
    after = json.loads(dumps.read_text().splitlines()[1])
    assert after == before
