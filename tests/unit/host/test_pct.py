from dflashctl.host.proxmox.pct import Pct

PCT = Pct(200, True, "pve", "ssh pve")


def test_a_container_that_ends_between_pcts_check_and_the_attach():
    said = (  # by LXC 5.0.2
        "lxc-attach: 200: ../src/lxc/attach.c: get_attach_context: 406 Connection refused - "
        "Failed to get init pid\n"
    )
    assert PCT.explain(said).message == "container 200 on pve is starting or shutting down"


def test_a_freeze_names_the_lock_and_nothing_that_only_looks_like_one():
    assert PCT.frozen("lock: snapshot\n").message.endswith("is frozen for a Proxmox snapshot")
    assert PCT.frozen("lock: migrate\n").message.endswith("for a Proxmox task (migrate)")
    plain = PCT.frozen("description: lock: backup\n")
    assert plain.message == "container 200 on pve is frozen"
    assert plain.hint.endswith("ssh pve sudo lxc-unfreeze -n 200")
