"""What flowcage's HTTP servers share: an address, a token, and uvicorn."""

import hmac
import ipaddress
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from flowcage.seam.errors import misconfigured

LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_SHORTEST_TOKEN = 16
_UNANSWERED_MS = 60_000


def check_token(token: object, name: str) -> None:
    if not (isinstance(token, str) and len(token) >= _SHORTEST_TOKEN and all("!" <= each <= "~" for each in token)):
        raise misconfigured(
            f"{name} must be {_SHORTEST_TOKEN} or more ASCII characters with no spaces; "
            "make one with `openssl rand -hex 32`"
        )


def bears(authorization: str, token: str) -> bool:
    """Whether an Authorization header has this bearer token. The comparison takes constant time."""
    scheme, _, sent = authorization.partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(sent.encode(), token.encode())


class Address:
    """An address to listen on, parsed from `[IP:]PORT`. With no IP it is loopback."""

    def __init__(self, written: str) -> None:
        host, _, port = written.rpartition(":")
        try:
            self.ip = ipaddress.ip_address("127.0.0.1" if host in ("", "localhost") else host.strip("[]"))
            self._port = range(65536).index(int(port))
        except ValueError:
            raise misconfigured(
                f"--http takes PORT or IP:PORT, such as 8765, 0.0.0.0:8765 or [::1]:8765, not {written!r}"
            ) from None
        self.host = f"[{self.ip}]" if self.ip.version == 6 else str(self.ip)
        self._written = written

    def listen(self) -> socket.socket:
        try:
            family = socket.AF_INET6 if self.ip.version == 6 else socket.AF_INET
            listener = socket.create_server((str(self.ip), self._port), family=family)
        except OSError as error:
            raise misconfigured(
                f"cannot listen on {self._written}: {error.strerror}; choose another address"
            ) from error
        # Connections inherit these options. Without TCP_NODELAY, a body waits for its headers to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if sys.platform == "linux":
            # A client that loses its network never closes its connection, so one that acknowledges nothing is dropped.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNANSWERED_MS)
        return listener


class Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the engine's owner, since uvicorn would wait for every run to finish."""
        yield
