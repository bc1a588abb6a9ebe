"""ssh lets us in, and then the account or Proxmox itself refuses. The true cause is named."""

import pytest

from tests.rig.kinds import in_container, on_both_transports

NO_COMMANDS = "the account root on 127.0.0.1 may log in, but not run commands"


def force_command(lab, command):
    keys = lab.folder / "etc/authorized_keys"
    keys.write_text(f'command="{command}" {keys.read_text()}')


def set_shell(lab, shell):
    passwd = lab.folder / "etc/passwd"
    passwd.write_text(passwd.read_text().replace("/bin/bash", shell, 1))


@on_both_transports
def test_an_sftp_only_account_is_named_by_commands_and_by_doctor(lab):
    lab.pve.reload_sshd("ForceCommand internal-sftp")
    said = lab.run("status", code=3).err
    assert f"{NO_COMMANDS} (it answers: This service allows sftp connections only.)" in said
    checks = lab.run("doctor", "--json", code=3).json["checks"]
    [failed] = [check for check in checks if check["state"] == "error"]
    assert failed["id"] == "login"
    assert NO_COMMANDS in failed["message"]


@pytest.mark.parametrize(
    ("lab", "restrict", "how", "answer"),
    [
        ("ssh-openssh", set_shell, "/usr/sbin/nologin", " (it answers: This account is currently"),
        ("ssh-fabric", set_shell, "/bin/false", "\n"),
        ("container-openssh", force_command, "/opt/removed-tool", " (it answers: bash: "),
        ("container-fabric", force_command, "cat >/dev/null", "\n"),  # it waits for more input
    ],
    indirect=["lab"],
)
def test_other_accounts_that_run_no_commands(lab, restrict, how, answer):
    restrict(lab, how)
    assert NO_COMMANDS + answer in lab.run("gpus", code=3).err


@in_container
def test_a_forced_command_that_passes_commands_on_is_not_blamed(lab):
    force_command(lab, "eval $SSH_ORIGINAL_COMMAND")
    lab.run("gpus")
    lab.sh("mount --bind /bin/false $(readlink -f /usr/bin/python3)")
    assert "python3 did not start in container 200" in lab.run("gpus", code=3).err


@on_both_transports
def test_pve_cluster_is_named_when_pct_cannot_reach_it(lab):
    (lab.pve.lxc / "ipcc").write_text("Connection refused")
    for command in ("status", "doctor"):
        result = lab.run(command, code=3)
        assert "pve-cluster is down on pve" in result.out + result.err
        assert "systemctl restart pve-cluster" in result.out + result.err

    (lab.pve.lxc / "ipcc").write_text("Transport endpoint is not connected")
    assert "pve-cluster does not answer on pve" in lab.run("status", code=3).err
    (lab.pve.lxc / "ipcc").write_text("Unknown error -1")
    assert "pct needs root on pve" in lab.run("status", code=3).err
