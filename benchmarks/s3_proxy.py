"""A loopback proxy that delays each request, as the way to a real object store would. Tests also spoil replies in it.

python -m benchmarks.s3_proxy SERVER_PORT MILLISECONDS     # prints its own port, and ends with its input
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator

_METHODS = (b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")
_BUFFER_BYTES = 1 << 20

#: Given the head of the latest request and a part of its reply: what to send on, or None to cut the connection.
Spoiler = Callable[[bytes, bytes], bytes | None]


@contextlib.contextmanager
def proxy(server_port: int, seconds: float = 0, spoil: Spoiler | None = None) -> Iterator[int]:
    """Yields the port to use in the server's place."""
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        threading.Thread(target=_accept, args=(listener, server_port, seconds, spoil), daemon=True).start()
        try:
            yield listener.getsockname()[1]
        finally:
            _hang_up(listener)


def _accept(listener: socket.socket, server_port: int, seconds: float, spoil: Spoiler | None) -> None:
    with contextlib.suppress(OSError):
        while True:
            client = listener.accept()[0]
            threading.Thread(target=_relay, args=(client, server_port, seconds, spoil), daemon=True).start()


def _relay(client: socket.socket, server_port: int, seconds: float, spoil: Spoiler | None) -> None:
    latest = [b""]

    def forward_requests() -> None:
        with contextlib.suppress(OSError):
            while data := client.recv(_BUFFER_BYTES):
                if data.startswith(_METHODS):
                    latest[0] = data.partition(b"\r\n\r\n")[0]
                    time.sleep(seconds)
                server.sendall(data)
        _hang_up(server)

    with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", server_port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=forward_requests, daemon=True).start()
        try:
            if spoil is None and hasattr(os, "splice"):
                _splice(server, client)
            else:
                while (data := server.recv(_BUFFER_BYTES)) and (sent := spoil(latest[0], data) if spoil else data):
                    client.sendall(sent)
        finally:
            _hang_up(client)


def _splice(source: socket.socket, target: socket.socket) -> None:
    """Without copying, so that the proxy takes little of the cores."""
    import fcntl

    out_of_pipe, into_pipe = os.pipe()
    try:
        with contextlib.suppress(OSError):
            fcntl.fcntl(into_pipe, fcntl.F_SETPIPE_SZ, _BUFFER_BYTES)
        while size := os.splice(source.fileno(), into_pipe, _BUFFER_BYTES):
            while size:
                size -= os.splice(out_of_pipe, target.fileno(), size)
    finally:
        os.close(out_of_pipe)
        os.close(into_pipe)


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    with proxy(int(sys.argv[1]), float(sys.argv[2]) / 1000) as own_port:
        print(own_port, flush=True)
        sys.stdin.read()
