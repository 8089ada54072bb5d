"""A loopback proxy that makes each round trip longer: `python -m bench.proxy PORT TO SECONDS`.

It delays what clients send, and lets them send more meanwhile, as a network does."""

import asyncio
import selectors
import sys


async def forward_bytes(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float
) -> None:
    loop = asyncio.get_running_loop()
    try:
        while chunk := await reader.read(1 << 20):
            if delay:
                loop.call_later(delay, writer.write, chunk)
            else:
                writer.write(chunk)
    except ConnectionError:
        pass  # To the other side, a reset is one more way to close.
    loop.call_later(delay, writer.close)


async def serve_proxy(port: int, upstream: int, delay: float) -> None:
    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection("127.0.0.1", upstream)
        await asyncio.gather(
            forward_bytes(reader, to_server, delay), forward_bytes(from_server, writer, 0)
        )

    server = await asyncio.start_server(connect, "127.0.0.1", port)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(
        serve_proxy(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])),
        # select() waits to the microsecond; epoll rounds up to a whole millisecond.
        loop_factory=lambda: asyncio.SelectorEventLoop(selectors.SelectSelector()),
    )
