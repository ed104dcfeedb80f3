"""A loopback link with a long round trip."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from socketserver import BaseRequestHandler, ThreadingTCPServer
from threading import Thread

Watch = Callable[[bytes], None]
"""Sees what the clients send."""


@contextmanager
def relay(address: str, target: str, round_trip_s: float, watch: Watch | None = None) -> Iterator[int]:
    """Passes connections on to `target`, and gives its port. Bytes are delayed, and bandwidth is not limited."""

    class Handler(BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection(split(target)) as server:
                back = Thread(target=carry, args=(server, self.request, round_trip_s / 2), daemon=True)
                back.start()
                carry(self.request, server, round_trip_s / 2, watch)
                back.join()

    class Server(ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True
        request_queue_size = 128

    with Server(split(address), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def split(address: str) -> tuple[str, int]:
    host, port = address.split(":")
    return host, int(port)


def carry(source: socket.socket, sink: socket.socket, delay_s: float, watch: Watch | None = None) -> None:
    under_way: SimpleQueue[tuple[float, bytes]] = SimpleQueue()

    def receive() -> None:
        with suppress(OSError):
            while data := source.recv(1 << 20):
                if watch:
                    watch(data)
                under_way.put((time.monotonic() + delay_s, data))
        under_way.put((0, b""))

    Thread(target=receive, daemon=True).start()
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for due, data in iter(under_way.get, (0, b"")):
            time.sleep(max(0, due - time.monotonic()))
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
