"""A proxy on the loopback that adds a round trip: `delay.py LISTEN_PORT TO_PORT SECONDS`."""

import asyncio
import sys
import time
from contextlib import suppress

LISTEN, TO, ROUND_TRIP = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])


async def carry(reader, writer):
    under_way = asyncio.Queue()

    async def take():
        with suppress(OSError):
            while chunk := await reader.read(1 << 18):
                under_way.put_nowait((time.monotonic() + ROUND_TRIP / 2, chunk))
        under_way.put_nowait((time.monotonic() + ROUND_TRIP / 2, b""))

    taking = asyncio.create_task(take())
    with suppress(OSError):
        while True:
            due, chunk = await under_way.get()
            await asyncio.sleep(due - time.monotonic())
            if not chunk:
                break
            writer.write(chunk)
            await writer.drain()
    taking.cancel()
    writer.close()


async def serve(reader, writer):
    await asyncio.sleep(ROUND_TRIP)  # TCP's handshake
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", TO, limit=1 << 20)
    await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))


async def main():
    server = await asyncio.start_server(serve, "127.0.0.1", LISTEN, limit=1 << 20)
    print("ready", flush=True)
    await server.serve_forever()


asyncio.run(main())
