"""Marks that run a test on several kinds of host. With none, it runs on the local one."""

import pytest


def on(*kinds):
    return pytest.mark.parametrize("lab", kinds, indirect=True)


EVERY_HOST = (
    *("local", "ssh-openssh", "ssh-fabric"),
    *("container-openssh", "container-fabric", "container-here"),
)
on_every_host = on(*EVERY_HOST)
on_three_hosts = on("local", "container-openssh", "container-fabric")
on_both_transports = on("container-openssh", "container-fabric")
on_plain_ssh = on("ssh-openssh", "ssh-fabric")
in_container = on("container-openssh")
here_and_in_container = on("local", "container-openssh")
in_privileged_too = on("container-openssh", "container-privileged")
under_systemd = on("container-systemd")
under_systemd_on_both_transports = on("container-systemd", "container-systemd-fabric")
under_systemd_as_a_user = on("ssh-systemd")
