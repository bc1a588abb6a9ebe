"""`forward`. The laptop's side is in the rig's own network, so its clients run there too."""

import json
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import pytest

import dflashctl
from tests.rig.kinds import on_both_transports
from tests.rig.waiting import wait_for

JOB = """

from aiohttp import web
from tensorboard.summary import Writer

writer = Writer("events")
for step in range(50):
    writer.add_scalar("loss", 50 - step, step)
writer.close()

async def shout(request):
    socket = web.WebSocketResponse()
    await socket.prepare(request)
    async for message in socket:
        await socket.send_str(message.data.upper())
    return socket

app = web.Application()
app.router.add_get("/", shout)
web.run_app(app, host="127.0.0.1", port=8765)
"""
BROWSER = """
import asyncio, json, os, sys
import aiohttp

async def main(sockets, board=None):
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        async def get(path):
            async with session.get(f"http://localhost:{board}{path}") as response:
                return await response.read()

        async def talk(text):
            async with session.ws_connect(f"http://127.0.0.1:{sockets}/") as socket:
                for _ in range(3):
                    await socket.send_str(text)
                    assert await socket.receive_str() == text.upper()

        if not board:
            return await talk("again")
        while b"loss" not in await get("/data/plugin/scalars/tags"):
            await asyncio.sleep(0.2)
        talks = (talk(os.urandom(size).hex()) for size in (1, 10, 1000, 1_000_000))
        page, script, *_ = await asyncio.gather(get("/"), get("/index.js"), *talks)
        assert b"TensorBoard" in page and len(script) > 1_000_000
        scalars = "/data/plugin/scalars/scalars?run=tl/events&tag=loss"
        while len(curve := json.loads(await get(scalars))) < 50:
            await asyncio.sleep(0.2)
        print(json.dumps([point[1:] for point in curve]))

asyncio.run(main(*sys.argv[1:]))
"""


def listeners(table):
    """The addresses and ports, in the kernel's spelling, of a copy of /proc/net/tcp."""
    return {row[1] for row in map(str.split, table.splitlines()) if row[3] == "0A"}


@on_both_transports
def test_tensorboard_and_a_websocket_work_and_come_back_after_a_cut(lab):
    lab.sh("ip link set lo up")  # the container's only interface: it has no route, and no sshd
    lab.put("/etc/hosts", "127.0.0.1 localhost\n")
    lab.write("serve.py", JOB)
    lab.configure(command="python serve.py", python=sys.executable)
    forward = lab.start("forward", "6006", "0:8765", "--json")
    ports = json.loads(wait_for(lambda: forward.out.endswith("\n") and forward.out))["ports"]
    assert [(one["port"], one["listening"]) for one in ports] == [(6006, False), (8765, False)]
    assert "another program has it" in lab.run("forward", "6006", code=1).err
    tables = lab.pve.run("sh", "-c", "cat /proc/net/tcp*")
    addresses = {one[:-5] for one in listeners(tables) if one.endswith(f":{6006:04X}")}
    assert addresses - {f"{1 << 24:032X}"} == {"0100007F"}  # ::1 and 127.0.0.1
    lab.pve.run("bash", "-c", ": < /dev/tcp/127.0.0.1/6006 || true")
    wait_for(lambda: "nothing listens on port 6006" in forward.err)

    lab.launch()
    board = lab.start("exec", "--", "python", "-m", "tensorboard.main", "--logdir", "..")
    lab.run("watch", "--until", "Running on")
    wait_for(
        lambda: "at http://localhost:6006" in board.err or board.process.poll() is not None, 120
    )
    assert board.process.poll() is None, board.err

    curve = lab.pve.run(sys.executable, "-c", BROWSER, str(ports[1]["local"]), "6006")
    assert json.loads(curve) == [[step, 50 - step] for step in range(50)]
    lab.pve.cut_connections()
    wait_for(lambda: "connecting again" in forward.err)
    lab.pve.run(sys.executable, "-c", BROWSER, str(ports[1]["local"]))  # the cut has ended `exec`
    forward.signal(signal.SIGINT)
    result = forward.finish(None)  # the rig's nsenter dies of the signal too
    wait_for(lambda: "0100007F:1776" not in listeners(lab.pve.run("cat", "/proc/net/tcp")))
    assert "connected again" in result.err
    assert "Traceback" not in forward.err


def test_the_api_and_bad_ports(lab):
    ready, stop = Queue(), threading.Event()
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        dflashctl.connect(config=lab.project / "hosts.yaml") as client,
        ThreadPoolExecutor() as pool,
    ):
        port = server.getsockname()[1]
        running = pool.submit(client.forward, [f"0:{port}"], on_ready=ready.put, stop=stop)
        try:
            [one] = ready.get(timeout=60)
            assert one["listening"]
            with socket.create_connection(("127.0.0.1", one["local"])) as near:
                with server.accept()[0] as far:
                    far.sendall(b"hello")
                assert near.recv(5) == b"hello"
        finally:
            stop.set()
        running.result()
        assert client.du()["tags"] == []  # the connection serves on
        for words in ([], ["0"], ["65536"], ["0.0.0.0:80:80"], ["1:2", "1:3"], ["²"]):
            with pytest.raises(dflashctl.UsageError):
                client.forward(words)
    assert "lead back to itself" in lab.run("forward", str(one["local"]), code=2).err
