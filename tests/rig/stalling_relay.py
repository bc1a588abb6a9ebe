"""A relay on the loopback that keeps a connection open, and stops forwarding after so many bytes.

Usage: `stalling_relay.py LISTEN_PORT TO_PORT BYTES`.
"""

import asyncio
import sys

LISTEN, TO, LIMIT = map(int, sys.argv[1:])


async def serve(reader, writer):
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", TO)
    carried = 0

    async def carry(source, target):
        nonlocal carried
        while chunk := await source.read(1 << 16):
            carried += len(chunk)
            if carried > LIMIT:
                await asyncio.sleep(3600)
            target.write(chunk)
            await target.drain()
        target.close()

    await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))


async def main():
    server = await asyncio.start_server(serve, "127.0.0.1", LISTEN)
    print("ready", flush=True)
    await server.serve_forever()


asyncio.run(main())
