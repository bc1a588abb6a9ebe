"""Check a host's key as ssh does.

fabric accepts any key, and paramiko's own loader knows neither wildcards nor markers.
"""

import base64
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import paramiko
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from dflashctl.host.ssh import errors as ssh_errors
from dflashctl.host.ssh.config import SshTarget


class _Entry(NamedTuple):
    marker: str
    kind: str
    key: str  # in base64
    file: Path


class KnownHosts(paramiko.MissingHostKeyPolicy):
    """paramiko's host key policy. The client has no keys, so it asks this about every host."""

    def __init__(self, target: SshTarget) -> None:
        self._target = target
        self._entries = [e for f in target.known_hosts_files() for e in _read(f, target.key_name)]

    def rank(self, algorithm: str) -> int:
        """Rank the key types that we can check first, since a host offers only one of its keys."""
        if "-cert-" in algorithm:
            return 1 if self._marked("@cert-authority") else 3
        kind = "ssh-rsa" if algorithm.startswith("rsa-") else algorithm
        return 0 if any(entry.kind == kind for entry in self._marked("")) else 2

    def missing_host_key(
        self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey
    ) -> None:
        offered, authority = key.get_base64(), self._authority(key)
        if any(entry.key in (offered, authority) for entry in self._marked("@revoked")):
            raise ssh_errors.revoked_host_key(self._target)
        if any(entry.key == offered for entry in self._marked("")):
            return
        if any(entry.key == authority for entry in self._marked("@cert-authority")):
            return
        if known := self._marked(""):
            raise ssh_errors.changed_host_key(self._target, str(known[0].file))
        line = f"{self._target.key_name} {key.get_name()} {offered}"
        raise ssh_errors.unknown_host_key(self._target, line)

    def _marked(self, marker: str) -> list[_Entry]:
        return [entry for entry in self._entries if entry.marker == marker]

    def _authority(self, key: paramiko.PKey) -> str | None:
        """Return the key that signed the host's certificate, if that is valid for this host."""
        if not key.public_blob:
            return None
        text = f"{key.public_blob.key_type} ".encode() + base64.b64encode(key.public_blob.key_blob)
        name = (self._target.get("hostkeyalias") or self._target.hostname).lower()
        try:
            certificate = serialization.load_ssh_public_identity(text)
            if not isinstance(certificate, serialization.SSHCertificate):
                return None
            certificate.verify_cert_signature()
        except (ValueError, InvalidSignature, UnsupportedAlgorithm):
            return None
        valid = (
            certificate.type == serialization.SSHCertificateType.HOST
            and certificate.valid_after <= time.time() < certificate.valid_before
            and not certificate.critical_options
            and _matches(",".join(p.decode() for p in certificate.valid_principals), name)
        )
        signer = certificate.signature_key().public_bytes(
            serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
        )
        return signer.split()[1].decode() if valid else None


def _read(file: Path, name: str) -> Iterator[_Entry]:
    try:
        lines = file.read_text("utf-8-sig", errors="replace").splitlines()
    except OSError:
        return
    for line in lines:
        words = line.split()
        marker = words.pop(0) if line.lstrip().startswith("@") else ""
        if len(words) >= 3 and not words[0].startswith("#") and _matches(words[0], name):
            yield _Entry(marker, words[1], words[2], file)


def _matches(patterns: str, name: str) -> bool:
    if patterns.startswith("|1|"):
        try:
            return paramiko.HostKeys.hash_host(name, patterns) == patterns
        except (ValueError, AssertionError):  # a damaged line, which ssh passes over too
            return False
    hits = [
        pattern
        for pattern in patterns.lower().split(",")
        if re.fullmatch(
            re.escape(pattern.lstrip("!")).replace(r"\*", ".*").replace(r"\?", "."), name
        )
    ]
    return bool(hits) and not any(pattern.startswith("!") for pattern in hits)
