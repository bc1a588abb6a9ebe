"""Three members' links on the loopback."""

import socket
import struct
import threading
import time
from contextlib import ExitStack

import pytest

from dflashctl.agent.supervisor.group_link import GroupLink

KEY = "1" * 32 + "2" * 32


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def links(port):
    member = {"address": "127.0.0.1", "nodes": 3}
    made = [
        GroupLink(member | {"node_rank": rank}, name, {"port": port, "key": KEY})
        for rank, name in enumerate("abc")
    ]
    yield made
    for link in made:
        link.leave("succeeded", 0, lambda: True)


def heard(*links):
    for _ in range(10):
        for link in links:
            link.keep()
        time.sleep(0.002)
    return [link.departure for link in links]


@pytest.mark.parametrize("leaver", [0, 1])
@pytest.mark.parametrize("state", ["failed", "stopped", "succeeded"])
def test_all_hear_of_a_member_that_leaves_without_success(links, leaver, state):
    assert heard(*links) == [None] * 3
    links[leaver].leave(state, 5, lambda: False)
    expected = None if state == "succeeded" else ("abc"[leaver], state)
    assert heard(*(link for link in links if link is not links[leaver])) == [expected] * 2


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_member_that_fails_before_the_others_have_started_waits_to_tell_them(links, leaver):
    leaving = threading.Thread(target=links[leaver].leave, args=("failed", 30, lambda: False))
    leaving.start()
    time.sleep(0.1)
    others = [link for link in links if link is not links[leaver]]
    while leaving.is_alive():
        heard(*others)
    assert heard(*others) == [("abc"[leaver], "failed")] * 2


@pytest.mark.parametrize(("reset", "how"), [(False, "unsupervised"), (True, "unreachable")])
def test_a_connection_that_ends_without_a_word(links, port, reset, how):
    a, b, _ = links
    heard(a, b)
    with socket.create_connection(("127.0.0.1", port)) as c:
        c.sendall(f'{KEY[32:]}\n"c"\n'.encode())
        assert heard(a, b) == [None] * 2
        c.recv(4096)
        c.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
    assert heard(a, b) == [("c", how)] * 2


def test_strangers_end_nothing_learn_no_password_and_keep_no_member_out(links, port):
    a, b, c = links
    claim = b'\n"b"\n["b", "failed"]\n'
    with ExitStack() as held:
        for words in [claim, KEY[:32].encode() + claim, b"\xff" * 9000, *[b""] * 100]:
            a.keep()
            stranger = held.enter_context(socket.create_connection(("127.0.0.1", port)))
            stranger.sendall(words)
        assert heard(a, b, c) == [None] * 3
        c.leave("stopped", 5, lambda: False)
        assert heard(a, b) == [("c", "stopped")] * 2
        assert stranger.recv(4096) == KEY[:32].encode() + b"\n"


def test_a_stranger_on_the_first_members_port_is_not_believed(links, port):
    with socket.create_server(("127.0.0.1", port)) as listener:
        links[1].keep()
        with listener.accept()[0] as peer:
            peer.sendall(b'hello\n"a"\n["a", "failed"]\n')
            assert heard(links[1]) == [None]
            assert peer.recv(4096) == b""
