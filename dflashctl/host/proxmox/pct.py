"""Proxmox's `pct`: its command lines, and what its failures mean."""

import re
from contextlib import suppress
from pathlib import Path

from dflashctl.agent.common.errors import HostError
from dflashctl.host.transport import Command, Transport, UploadFailed

_STAGED = b"dflashctl-stage "
# This shell owns the staging folder. It waits on stdin while the file is copied, so the folder goes
# however the deploy ends, a dropped connection included.
_STAGE_AND_PUSH = (
    'd=$(mktemp -d "${TMPDIR:-/var/tmp}/dflashctl.XXXXXXXX") || exit; '
    """trap 'rm -rf "$d"' EXIT; trap exit HUP INT TERM PIPE; """
    f'echo "{_STAGED.decode()}$d"; to=$1; shift; read -r go && "$@" "$d/bundle" "$to" >&2'
)
_PUSH_TIMEOUT = 3600
# What pve-cluster's refusal of a user turns into.
_USER_REJECTED = ("Unknown error -1", "Is a directory", "Permission denied", "Operation not perm")


class Frozen(HostError):
    """The container's processes are frozen, though `pct status` calls it running."""


class Pct:
    def __init__(self, container: int, sudo: bool, machine: str, shell: str) -> None:
        """`shell` is the ssh command that a person types to reach the Proxmox host, if any."""
        self._id, self._machine, self._shell = str(container), machine, shell
        self._sudo = ["sudo"] if sudo else []
        self._pct = ["sudo", "-n", "pct"] if sudo else ["pct"]
        self._container = f"container {container} on {machine}"
        # Each holds 1 while its cgroup is frozen, and anyone may read it.
        cgroups = f"/sys/fs/cgroup/lxc/{container}", f"/sys/fs/cgroup/lxc/{container}/ns"
        self.freezer_files = [f"{cgroup}/cgroup.freeze" for cgroup in cgroups]

    def command(self, verb: str, *rest: str) -> list[str]:
        return [*self._pct, verb, self._id, *rest]

    def words(self, verb: str, *rest: str) -> list[str]:
        """Return a pct command as a person would type it on the Proxmox host."""
        return [*self._sudo, "pct", verb, self._id, *rest]

    def push(self, transport: Transport, source: Path, destination: str) -> str:
        """Copy a file in, and return pct's complaints. pct exits 0 even if the copy fails."""
        if not destination.isascii():
            raise UploadFailed("pct garbles a path that is not ASCII")
        script = ["sh", "-c", _STAGE_AND_PUSH, "sh", destination, *self.command("push")]
        command, timeout = transport.start(script), 1
        failure: UploadFailed | None = None
        try:
            if folder := _staging_folder(command):
                transport.upload(source, f"{folder}/bundle")
                with suppress(OSError):
                    command.write(b"go\n")
                timeout = _PUSH_TIMEOUT
        except UploadFailed as error:
            failure = error
        finally:
            code, errors = command.finish(timeout)
        if failure or not folder:
            failure = failure or UploadFailed(errors.strip() or "no staging folder")
            # With the connection gone, streaming the bundle would be no cure.
            raise transport.explain(code, errors) or failure
        if code != 0:
            raise self.explain(errors) or HostError(
                f"pct push failed: {errors.strip() or 'the connection was lost'}",
                "the current release is unchanged: deploy again",
            )
        return " ".join(line for line in errors.splitlines() if line.startswith("failed to"))

    def explain(self, errors: str) -> HostError | None:
        """Recognize a pct failure by its text, since its exit codes overlap with others'."""
        container = self._container
        if "not running!" in errors or "to a running CT" in errors:
            start = self._as_typed(*self.words("start"))
            return HostError(f"{container} is stopped", f"start it with: {start}")
        if re.search(r"lxc-attach: .*Failed to get (init pid|attach context)", errors):
            status = self._as_typed(*self.words("status"))
            return HostError(
                f"{container} is starting or shutting down", f"try again, or see: {status}"
            )
        if re.search(r"Configuration file '.*' does not exist", errors):
            find = f"{self._shell} ls /etc/pve/nodes/*/lxc/{self._id}.conf".strip()
            return HostError(
                f"there is no {container}",
                f"check `container`; if it is on another node, this names the node: {find}",
            )
        if "can't lock file" in errors:
            return HostError(
                f"{container} is locked by another Proxmox task, such as a backup",
                "wait for it, or set `transfer: stream`, which takes no lock",
            )
        return explain_access(errors, self._machine)

    def frozen(self, config: str = "") -> Frozen:
        """Return the error for a frozen container. Its `pct config` names the task, if any."""
        thaw = self._as_typed(*self._sudo, "lxc-unfreeze", "-n", self._id)
        if lock := re.search(r"^lock: (\S+)", config, re.MULTILINE):
            task = lock[1] if lock[1] in ("backup", "snapshot") else f"task ({lock[1]})"
            return Frozen(
                f"{self._container} is frozen for a Proxmox {task}",
                f"try again when that has ended; if Proxmox shows no such task, thaw it: {thaw}",
            )
        return Frozen(f"{self._container} is frozen", f"if nobody needs that, thaw it: {thaw}")

    def _as_typed(self, *words: str) -> str:
        return " ".join([self._shell, *words]).strip()


def explain_access(errors: str, machine: str) -> HostError | None:
    """Return the error that explains why pct cannot be run at all, if that is the case."""
    cluster = re.search(r"ipcc_send_rec\[\d+\] failed: (.*)", errors)
    if "please run as root" in errors or (cluster and cluster[1].startswith(_USER_REJECTED)):
        return HostError(f"pct needs root on {machine}", "connect as root, or set `sudo: true`")
    if cluster:
        state = "is down" if cluster[1].startswith("Connection refused") else "does not answer"
        return HostError(
            f"pve-cluster {state} on {machine}, and pct cannot work without it: {cluster[0]}",
            "as root there, see why with `journalctl -u pve-cluster -n 20`, and then run "
            "`systemctl restart pve-cluster`; runs in the container go on meanwhile",
        )
    if re.search(r"pct: (command )?not found|not found: pct", errors):
        return HostError(
            f"there is no pct on the PATH of {machine}",
            "is it a Proxmox host? A user who is not root needs `sudo: true`",
        )
    if refusal := re.search(r"sudo: (a password is required|.*not found)|.*sudoers.*", errors):
        return HostError(
            f"sudo does not run pct on {machine}: {refusal[0].strip()}",
            "connect as root, or add to sudoers there: USER ALL=(root) NOPASSWD: /usr/sbin/pct",
        )
    return None


def _staging_folder(command: Command) -> str | None:
    """Read the staging folder's path, which may follow a login shell's banner."""
    seen = b""
    while chunk := command.read(4096):
        seen += chunk
        if found := re.search(re.escape(_STAGED) + rb"(.+)\n", seen):
            return found[1].decode(errors="replace")
    return None
