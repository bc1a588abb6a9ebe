"""The commands beside the one-liners that they replace: `python -m benchmarks.commands [PART...]`.

It needs root, about 6 GB of free disk, and for `ansible`, a package index. docs/speed.md has the
method and the results.
"""

import os
import random
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import yaml

from benchmarks.distant_rig import PORT, DistantRig, distant_rig, in_turn

ROUNDS = 5
FILE_BYTES = 18_000
GIGABYTE = 1_000_000_000
HOSTS = 16
ANSIBLE = Path(__file__).parents[1] / ".venv-ansible"

_WAYS = {
    "stream": {"transfer": "stream"},
    "push": {"transfer": "push"},
    "fabric": {"transfer": "stream", "transport": "fabric"},
}
_BARE_APP = "import typer\napp = typer.Typer()\n@app.command()\ndef hello() -> None: ...\napp()\n"


def configure(rig: DistantRig, **settings: object) -> None:
    hosts = {name: way | {"workspace": f"/workspace/{name}"} for name, way in _WAYS.items()}
    top = {"ssh": "pve", "container": 200, "default": "stream", "hosts": hosts, **settings}
    (rig.project / "hosts.yaml").write_text(yaml.safe_dump(top))


def sources(rig: DistantRig, count: int) -> list[Path]:
    """Real Python files of the standard library, those nearest to 18 kB."""
    library = Path(os.__file__).parent
    found = [*library.glob("*.py"), *library.glob("[aehlux]*/*.py")]
    found.sort(key=lambda path: (abs(path.stat().st_size - FILE_BYTES), path))
    (rig.project / "src").mkdir()
    return [Path(shutil.copy(p, rig.project / f"src/m{n}.py")) for n, p in enumerate(found[:count])]


def after_edits(files: list[Path], work: Callable[[], float]) -> float:
    for path in files:
        with path.open("a") as file:
            file.write(f"EDIT = {time.time_ns()}\n")
    return work()


def deploy_line(files: list[Path]) -> str:
    """One scp and one ssh in all, which is the fastest way to type it."""
    paths = " ".join(f"src/{path.name}" for path in files)
    check = "import ast, sys; [ast.parse(open(name).read()) for name in sys.argv[1:]]"
    pushes = " && ".join(f"pct push 200 $TMPDIR/{path.name} /root/{path.name}" for path in files)
    copy = f"scp -q {paths} pve:$TMPDIR/../staging"
    return f"python3 -c '{check}' {paths}; {copy}; ssh pve '{pushes}'"


def contenders(rig: DistantRig, *command: str) -> dict[str, Callable[[], float]]:
    def cold() -> float:
        rig.go_cold()
        return rig.ours(*command, "-H", "stream")

    def warm(host: str) -> float:
        return rig.ours(*command, "-H", host)

    return {"cold": cold, **{name: partial(warm, name) for name in _WAYS}}


def show(work: str, times: dict[str, float], peer: str) -> None:
    print(f"{work}: {peer} {times[peer]:.2f} s", flush=True)
    for name, seconds in times.items():
        if name != peer:
            ratio = times[peer] / seconds
            print(
                f"  {name:8} {seconds:6.2f} s  {ratio:.2f} times as fast, {1 / ratio:.2f} the time"
            )


def deploy(rig: DistantRig) -> None:
    files = sources(rig, 30)
    configure(rig, files="src")
    for way in _WAYS:
        rig.ours("deploy", "-H", way)
    for count, rounds in ((2, ROUNDS), (30, 3)):
        line = deploy_line(files[:count])
        work = contenders(rig, "deploy") | {"typed": partial(rig.typed, line)}
        edited = {name: partial(after_edits, files[:count], w) for name, w in work.items()}
        show(f"deploy {count} files", in_turn(rounds, **edited), "typed")


def ansible(rig: DistantRig) -> None:
    if not (ANSIBLE / "bin/ansible-playbook").exists():
        subprocess.run([sys.executable, "-m", "venv", ANSIBLE], check=True)
        install = [str(ANSIBLE / "bin/pip"), "install", "-q", "--no-compile", "ansible", "paramiko"]
        subprocess.run(install, check=True)
    files = sources(rig, 30)
    configure(rig, files="src")
    rig.ours("deploy")
    variables = {
        "ansible_connection": "community.proxmox.proxmox_pct_remote",
        "ansible_host": "127.0.0.1",
        "ansible_port": PORT,
        "ansible_user": "root",
        "ansible_private_key_file": str(rig.lab.pve.ssh / "key"),
        "ansible_python_interpreter": "/usr/bin/python3",
        "ansible_remote_tmp": "/tmp",
        "proxmox_vmid": 200,
    }
    # The plugin calls /usr/sbin/pct. This mount is the rig's own.
    overlay = f"lowerdir={rig.lab.folder}/sbin:/usr/sbin"
    rig.lab.pve.run("mount", "-t", "overlay", "overlay", "-o", overlay, "/usr/sbin")
    for count in (2, 30):
        task = {
            "copy": {"src": "{{ item }}", "dest": "/root/"},
            "loop": list(map(str, files[:count])),
        }
        play = {"hosts": "all", "gather_facts": False, "vars": variables, "tasks": [task]}
        (rig.project / "play.yaml").write_text(yaml.safe_dump([play]))
        playbook = partial(rig.typed, f"{ANSIBLE}/bin/ansible-playbook -i ct, play.yaml")
        times = in_turn(
            1,
            ansible=partial(after_edits, files[:count], playbook),
            stream=partial(after_edits, files[:count], lambda: rig.ours("deploy")),
        )
        show(f"deploy {count} files", times, "ansible")


def many(rig: DistantRig) -> None:
    """One project each, in git, of small modules in folders of a hundred."""
    work = {}
    for count in (10, 10_000):
        root = rig.project / str(count)
        for number in range(count):
            path = root / f"package{number // 100}/module{number}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"import os\n\n\ndef f{number}():\n    return os.sep * {number}\n")
        settings = {"ssh": "pve", "container": 200, "workspace": f"/workspace/{count}"}
        hosts = {"hosts": {"lab": settings | _WAYS["stream"]}}
        (root / "hosts.yaml").write_text(yaml.safe_dump(hosts))
        commit = "git -c user.name=A -c user.email=a@example.com commit -qm First"
        rig.typed(f"cd {root}; git init -q; git add .; {commit}; sleep 2")
        command = ["deploy", "--config", str(root / "hosts.yaml")]
        print(f"the first deploy of {count:,} files: {rig.ours(*command):.2f} s")
        edited = [root / "package0/module0.py"]
        work[f"{count:,}"] = partial(after_edits, edited, partial(rig.ours, *command))
        after_edits(edited, time.time)
        result = rig.lab.run(*command, "--json").json
        print(f"  a second sends {result['changed']}, in {result['bytes_sent']} bytes")
    show("one change among", in_turn(ROUNDS, **work), "10")


def launch(rig: DistantRig) -> None:
    """The job's first line is the time, by the one clock that all share here."""
    files = sources(rig, 2)
    (rig.project / "src/job.py").write_text("import time\nprint(time.time())\ntime.sleep(600)\n")
    shutil.copy(rig.project / "src/job.py", rig.lab.file("/root/typed_job.py"))
    configure(rig, files="src", command="python3 src/job.py")
    restart = (
        "tmux kill-session -t typed 2>/dev/null; sleep 3; rm -rf /tmp/torchinductor_root; "
        "tmux new -d -s typed 'python3 -u /root/typed_job.py >/root/typed.log'"
    )
    remote = shlex.quote(f"pct exec 200 -- bash -c {shlex.quote(restart)}")
    line = f"{deploy_line(files)}; ssh pve {remote}"

    def to_first_line(log: str, work: Callable[[], object]) -> float:
        began = time.time()
        work()
        while not (text := rig.lab.file(log).read_text()) or float(text) < began:
            time.sleep(0.01)
        return float(text) - began

    work = {"typed": partial(to_first_line, "/root/typed.log", partial(rig.typed, line))}
    for name, run in contenders(rig, "launch", "--deploy", "--tag", "tl", "--force").items():
        log = f"{name.replace('cold', 'stream')}/train_tl.log"
        work[name] = partial(to_first_line, log, run)
        run()
    edited = {name: partial(after_edits, files, one) for name, one in work.items()}
    show("launch --deploy to the first line", in_turn(3, **edited), "typed")


def queries(rig: DistantRig) -> None:
    configure(rig, files="job.py", command="python3 job.py")
    rig.lab.set_gpus(gpus=[{"index": number, "name": "NVIDIA H100"} for number in range(8)])
    for way in _WAYS:
        rig.ours("launch", "--deploy", "--tag", "tl", "--session", way, "-H", way)
    smi = "/usr/local/bin/nvidia-smi --query-gpu=index,name --format=csv,noheader,nounits"
    for command in ("gpus", "status"):
        work = contenders(rig, command)
        del work["push"]
        typed = partial(rig.typed, f"ssh pve pct exec 200 -- {smi}")
        show(command, in_turn(ROUNDS, typed=typed, **work), "typed")


def group(rig: DistantRig) -> None:
    """Each host is a container of its own, behind a connection of its own."""
    hosts = {f"h{n}": {"ssh": f"pve{n}", "container": 300 + n} for n in range(HOSTS)}
    for number in range(HOSTS):
        rig.lab.pve.add_container(300 + number)
    rig.lab.pve.bridge({300 + number: f"10.77.0.{2 + number}" for number in range(HOSTS)})
    file = {"hosts": hosts, "groups": {"all": list(hosts)}, "files": "job.py", "transfer": "stream"}
    (rig.project / "hosts.yaml").write_text(yaml.safe_dump(file | {"command": "python3 job.py"}))
    rig.lab.pve.reload_sshd(f"MaxStartups {4 * HOSTS}")  # one sshd plays all of them
    rig.ours("launch", "--deploy", "--tag", "tl", "-H", "all", "--", "steps:20", "sleep:600")
    time.sleep(5)
    times = in_turn(
        ROUNDS,
        one=lambda: rig.ours("status", "-H", "h0"),
        sixteen=lambda: rig.ours("status", "-H", "all"),
    )
    show("status", times, "one")

    def bare(count: int) -> float:
        """What the hosts cost with no dflashctl, as they share this machine's cores."""
        ssh = "ssh -o ControlMaster=auto -o ControlPersist=60 -S $TMPDIR/bare%n"
        lines = (f"{ssh} pve{n} pct exec {300 + n} -- python3 -c pass &" for n in range(count))
        return rig.typed(f"{' '.join(lines)} wait")

    bare(HOSTS)
    times = in_turn(ROUNDS, one=partial(bare, 1), sixteen=partial(bare, HOSTS))
    show("an empty Python on a warm connection", times, "one")


def help_page(rig: DistantRig) -> None:
    (rig.project / "bare.py").write_text(_BARE_APP)
    times = in_turn(
        4 * ROUNDS,
        typer=lambda: rig.time([sys.executable, "bare.py", "--help"]).seconds,
        ours=lambda: rig.ours("--help"),
    )
    show("--help", times, "typer")


def gigabyte(rig: DistantRig) -> None:
    """Random bytes, which compress as little as weights do."""
    draw = random.Random(0)
    with (rig.project / "big").open("wb") as file:
        file.writelines(draw.randbytes(GIGABYTE // 100) for _ in range(100))
    configure(rig, files="big", command="true")
    staged = rig.lab.pve.staging / "big"
    typed = rig.typed(f"scp -q big pve:{staged}; ssh pve pct push 200 {staged} /root/big")
    staged.unlink()
    rig.ours("gpus")
    up = {way: rig.time([*rig.cli, "deploy", "-H", way]) for way in _WAYS}
    show("1 GB up", {"typed": typed, **{w: c.seconds for w, c in up.items()}}, "typed")
    for way in _WAYS:
        shutil.rmtree(rig.lab.file(f"{way}/.dflashctl"))
        rig.lab.file(f"{way}/runs/tl").mkdir(parents=True)
        rig.lab.file(f"{way}/runs/tl/big").hardlink_to(rig.lab.file("/root/big"))
    typed = rig.typed(f"ssh pve pct pull 200 /root/big {staged}; scp -q pve:{staged} big")
    staged.unlink()
    down = {}
    for way in ("stream", "fabric"):
        down[way] = rig.time([*rig.cli, "pull", "big", "--tag", "tl", "--to", "back", "-H", way])
        rig.typed("cmp big back/big; rm -r back")
    show("1 GB down", {"typed": typed, **{w: c.seconds for w, c in down.items()}}, "typed")
    for name, costs in (("up", up), ("down", down)):
        print(f"peak memory, {name}:", *(f"{w} {c.megabytes:.0f} MB" for w, c in costs.items()))


PARTS = {
    "deploy": deploy,
    "ansible": ansible,
    "many": many,
    "launch": launch,
    "queries": queries,
    "group": group,
    "help": help_page,
    "gigabyte": gigabyte,
}


def main() -> None:
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"error: there is no part {min(unknown)}; the parts are {', '.join(PARTS)}")
    for name in sys.argv[1:] or PARTS:
        with distant_rig() as rig:
            PARTS[name](rig)


if __name__ == "__main__":
    main()
