"""Survey the operating system where jobs run, and install its packages. This needs no Python."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dflashctl.host.machine import Machine
from dflashctl.host.shell.scripts import IS_PROXMOX, ScriptResult, run_inside

_PATH = "PATH=$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin; export PATH"
_SURVEY = f"""
{_PATH}
test -r /etc/os-release && . /etc/os-release
echo "name=${{PRETTY_NAME:-$(uname -s)}}"; echo "uid=$(id -u)"
{IS_PROXMOX} && echo proxmox=yes
for p in apt-get bash tmux gcc g++ git; do command -v $p >/dev/null && echo "program=$p"; done
test -e /usr/include/stdio.h && echo program=libc-headers
# python3-minimal alone lacks most of the standard library.
python3 -B -c 'import ctypes, json' 2>/dev/null && echo program=python3
# Their installers add these folders to the PATH of a login shell only.
home=$(getent passwd "$(id -u)" | cut -d: -f6)
for d in .local/bin .cargo/bin bin; do PATH=$PATH:$home/$d; done
for d in "$home"/ /opt/; do
    for n in conda miniforge3 mambaforge miniconda3 anaconda3; do PATH=$PATH:$d$n/bin; done
done
echo "uv=$(command -v uv)"
echo "conda=$(command -v micromamba || command -v mamba || command -v conda)"
"""
# A mirror that is down only warns at `update`, so the failure that counts is that of `install`.
_INSTALL = f"""
{_PATH}
unset TMPDIR
export DEBIAN_FRONTEND=noninteractive LC_ALL=C NEEDRESTART_SUSPEND=1
apt-get -q update
apt-get -q -y -o Dpkg::Use-Pty=0 -o DPkg::Lock::Timeout=300 -o Dpkg::Options::=--force-confold \\
    install --no-install-recommends --no-remove"""


class System(NamedTuple):
    name: str
    is_root: bool
    is_proxmox: bool
    programs: frozenset[str]
    tools: dict[str, str]  # the paths of `uv` and of a `conda`, empty for one that is missing


def survey(machine: Machine) -> System:
    answer = run_inside(machine, _SURVEY)
    return System(
        answer.value("name"),
        answer.value("uid") == "0",
        bool(answer.value("proxmox")),
        frozenset(answer.values("program")),
        {tool: answer.value(tool) for tool in ("uv", "conda")},
    )


def has_sudo(machine: Machine) -> bool:
    return run_inside(machine, "sudo -n sh -c :").code == 0


def install_packages(
    machine: Machine,
    packages: Sequence[str],
    env: Mapping[str, str],
    sudo: bool,
    on_line: Callable[[str], None],
) -> ScriptResult:
    """Run apt-get with only the proxies of `env`, since a PYTHONPATH could break dpkg."""
    proxies = {
        name.lower(): value  # apt reads only lower-case names
        for name, value in sorted(env.items())
        if re.fullmatch(r"(https?|ftp|no)_proxy", name.lower())
    }
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in proxies.items())
    return run_inside(machine, f"{exports}{_INSTALL} {shlex.join(packages)}", on_line, sudo)
