"""The MCP server that an agent starts: a pipe from its stdin and stdout to the Unix socket of the real one.

It is run by path and imports only the standard library, to start in milliseconds.
"""

import os
import socket
import sys
import threading

_CHUNK = 1 << 16


def _send_requests(connection: socket.socket) -> None:
    while data := os.read(sys.stdin.fileno(), _CHUNK):
        connection.sendall(data)
    connection.shutdown(socket.SHUT_WR)


def _relay(path: str) -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        threading.Thread(target=_send_requests, args=(connection,), daemon=True).start()
        while data := connection.recv(_CHUNK):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _relay(sys.argv[1])
