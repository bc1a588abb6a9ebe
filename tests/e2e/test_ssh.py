"""Whatever makes `ssh pve` work makes dflashctl work, on both transports."""

import shlex
import shutil
import subprocess

import pytest

from tests.rig.kinds import on, on_both_transports, on_plain_ssh
from tests.rig.proxmox import PASSWORD, PORT, keygen

ADDRESS = f"HostName 127.0.0.1\n Port {PORT}\n User root"
NAME = f"[127.0.0.1]:{PORT}"


def ssh_file(lab, name, text):
    (lab.pve.ssh / name).write_text(text)


def works(lab):
    assert lab.sh("ssh -o BatchMode=yes pve echo by hand") == "by hand\n"
    assert lab.run("deploy", "--json").json["changed"] == ["job.py"]


def without_ssh_client(lab):
    (lab.folder / "no-ssh").mkdir()
    (lab.folder / "no-ssh/nsenter").symlink_to(shutil.which("nsenter"))
    lab.env["PATH"] = str(lab.folder / "no-ssh")


AWKWARD_CONFIGS = {
    "include": "Include conf.d/*",
    "match final": f"Host pve\n {ADDRESS}\nMatch final host 127.0.0.1\n IdentityFile ~/.ssh/key",
    "comment": f"Host pve\n {ADDRESS} # the boss\n IdentityFile ~/.ssh/key # ours",
    "missing key": f"Host pve\n {ADDRESS}\n IdentityFile ~/.ssh/gone\n IdentityFile %d/.ssh/key",
    "no jump": "Host pve\n ProxyJump none\nHost *\n ProxyJump other\n Include conf.d/*",
    "proxy command": f"Host pve\n ProxyCommand ssh -W %h:%p gate\nHost gate\n {ADDRESS}\n"
    " IdentityFile ~/.ssh/key\nHost *\n Include conf.d/*",
}


@on_plain_ssh
@pytest.mark.parametrize("case", AWKWARD_CONFIGS)
def test_ssh_configs(lab, case):
    (lab.pve.ssh / "conf.d").mkdir()
    (lab.pve.ssh / "config").rename(lab.pve.ssh / "conf.d/pve")
    ssh_file(lab, "config", AWKWARD_CONFIGS[case] + "\n")
    works(lab)


@on_both_transports
def test_a_config_made_for_a_login_shell(lab):
    config = (lab.pve.ssh / "config").read_text()
    ssh_file(lab, "config", config + " RemoteCommand tmux attach\n RequestTTY force\n")
    assert "cannot push" not in lab.run("deploy").err


@on_both_transports
def test_proxy_jump_and_a_config_file_of_its_own(lab):
    lab.write(
        "ssh_config",
        f"Host inner\n ProxyJump gate,root@second:{PORT}\nHost *\n {ADDRESS}\n"
        " IdentityFile ~/.ssh/key\n",
    )
    lab.configure(ssh="inner", ssh_config="ssh_config")
    assert "cannot push" not in lab.run("deploy").err
    assert lab.pve.logins() == 3


@on_plain_ssh
def test_a_jump_hosts_key_is_checked_too(lab):
    config = (
        f"Host pve\n ProxyJump gate\nHost gate\n HostKeyAlias gate.example.com\nHost *\n {ADDRESS}"
    )
    ssh_file(lab, "config", config + "\n IdentityFile ~/.ssh/key\n")
    result = lab.run("gpus", code=3)
    assert "the host key of gate.example.com is not known" in result.err
    assert lab.pve.logins() == 0


@on_plain_ssh
def test_user_host_and_port_with_no_config(lab):
    (lab.pve.ssh / "config").unlink()
    (lab.pve.ssh / "key").rename(lab.pve.ssh / "id_ed25519")
    lab.configure(ssh=f"root@127.0.0.1:{PORT}")
    assert lab.run("deploy", "--json").json["changed"] == ["job.py"]


@on_plain_ssh
@pytest.mark.parametrize("named_by", ["SSH_AUTH_SOCK", "IdentityAgent"])
def test_a_key_that_only_the_agent_has(lab, named_by):
    socket = lab.folder / "agent"
    lab.sh(f"ssh-agent -a {socket} && SSH_AUTH_SOCK={socket} ssh-add ~/.ssh/key && rm ~/.ssh/key")
    assert "refused the login of root" in lab.run("gpus", code=3).err
    if named_by == "SSH_AUTH_SOCK":
        lab.env[named_by] = str(socket)
    else:
        ssh_file(lab, "config", f"Host pve\n {ADDRESS}\n IdentityAgent {socket}\n")
    works(lab)


@on_plain_ssh
@pytest.mark.parametrize("form", ["hashed", "wildcard", "other file", "other type", "authority"])
def test_known_hosts_forms(lab, form):
    key, other = lab.pve.host_key, keygen(lab.folder / "other")
    noise = f"# a comment\n@revoked * {other}@cert-authority *.example.com {other}broken line\n"
    if form == "hashed":
        lab.sh("ssh-keygen -H")
    elif form == "wildcard":
        ssh_file(lab, "known_hosts", f"{noise}pve.example.com,[127.0.0.*]:22?2 {key}\n")
    elif form == "other file":
        (lab.pve.ssh / "known_hosts").rename(lab.pve.ssh / "lab hosts")
        config = (lab.pve.ssh / "config").read_text()
        ssh_file(lab, "config", config + ' UserKnownHostsFile ~/.ssh/none "~/.ssh/lab hosts"\n')
    elif form == "other type":
        ssh_file(lab, "known_hosts", f"{NAME} {keygen(lab.folder / 'rsa', '-t', 'rsa')}")
        lab.pve.reload_sshd(f"HostKey {lab.folder}/rsa")
    else:
        certify(lab, "127.0.0.1")
    works(lab)


def certify(lab, principal):
    authority, key = lab.folder / "ca", lab.folder / "etc/host_key"
    ssh_file(lab, "known_hosts", f"@cert-authority * {keygen(authority)}")
    sign = ["ssh-keygen", "-q", "-s", authority, "-I", "pve", "-h", "-n", principal, f"{key}.pub"]
    subprocess.run(sign, check=True)
    lab.pve.reload_sshd(f"HostCertificate {key}-cert.pub")


@on_plain_ssh
def test_a_certificate_for_another_host_is_refused(lab):
    certify(lab, "other.example.com")
    assert "is not known" in lab.run("gpus", code=3).err


@on_plain_ssh
def test_an_unknown_key_is_refused_and_the_advice_works(lab):
    ssh_file(lab, "known_hosts", f"[127.0.0.*]:{PORT},!{NAME} {lab.pve.host_key}\n")
    config = (lab.pve.ssh / "config").read_text()
    ssh_file(lab, "config", config + " StrictHostKeyChecking no\n")

    said = lab.run("deploy", code=3).err

    assert f"the host key of {NAME} is not known" in said
    assert lab.pve.logins() == 0
    advice = said.partition("accept it: ")[2].splitlines()[0]
    terminal = lab.terminal(program=shlex.split(advice))
    terminal.expect("fingerprint")
    terminal.type("yes\n")
    assert terminal.finish() == 0
    lab.run("deploy")


@on_plain_ssh
def test_a_changed_key_is_refused_and_the_advice_works(lab):
    ssh_file(lab, "known_hosts", f"{NAME} {keygen(lab.folder / 'other')}")
    said = lab.run("deploy", code=3).err
    assert f"the host key of {NAME} has changed" in said
    assert lab.pve.logins() == 0
    lab.sh(said.partition("remove the old key: ")[2].splitlines()[0])
    assert "is not known" in lab.run("deploy", code=3).err


@on_plain_ssh
def test_a_revoked_key_is_refused(lab):
    ssh_file(lab, "known_hosts", f"{NAME} {lab.pve.host_key}\n@revoked * {lab.pve.host_key}\n")
    assert "revoked" in lab.run("gpus", code=3).err


@on("ssh-fabric")
def test_a_password_from_the_environment(lab):
    (lab.pve.ssh / "key").unlink()
    lab.configure(transport="auto", password="${PVE_PASSWORD}")
    assert "needs the variable PVE_PASSWORD" in lab.run("gpus", code=2).err
    lab.env["PVE_PASSWORD"] = "wrong"
    assert "refused the login" in lab.run("gpus", code=3).err
    lab.env["PVE_PASSWORD"] = PASSWORD
    lab.run("gpus")


@on_both_transports
@pytest.mark.parametrize("secret", ["password", "passphrase"])
def test_a_terminal_is_asked_once(lab, secret):
    key = lab.pve.ssh / "key"
    if secret == "password":
        key.unlink()
    else:
        subprocess.run(["ssh-keygen", "-q", "-p", "-N", PASSWORD, "-f", key], check=True)
    terminal = lab.terminal("deploy")
    terminal.expect(secret)
    terminal.type(PASSWORD + "\n")
    assert terminal.finish() == 0
    assert PASSWORD not in terminal.text


@on("container-fabric")
def test_a_laptop_with_no_ssh_client(lab):
    (lab.pve.ssh / "config").rename(lab.pve.ssh / "pve.conf")
    ssh_file(lab, "config", "Include pve.conf # the lab\r\nHost *\r\n User nobody # not us\r\n")
    lab.configure(transport="auto")
    without_ssh_client(lab)
    assert lab.run("deploy", "--json").json["changed"] == ["job.py"]


@on_plain_ssh
def test_a_host_that_is_down(lab):
    lab.configure(ssh="pve:2223")
    said = lab.run("gpus", code=3).err
    assert "cannot reach 127.0.0.1 on port 2223" in said
    assert "Connection refused" in said


@on_both_transports
def test_a_chatty_login_shell_and_a_missing_locale(lab):
    (lab.home / ".bashrc").write_text(
        "echo Welcome to pve; echo careful >&2; export LANG=xx_XX.UTF-8\n"
    )
    result = lab.launch(flags=["--json"])
    assert result.json["state"] == "running"
    assert "so using `transfer: stream`" in result.err  # a banner breaks scp and sftp themselves
    assert list(lab.pve.staging.iterdir()) == []
