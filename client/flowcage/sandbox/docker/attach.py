"""A container's stdin, stdout and stderr as asyncio streams.

docker-py's own attach blocks, has no timeout, and can swallow the first bytes, so we make this one request.
"""

import asyncio
import ssl
import struct
from collections.abc import Iterator
from urllib.parse import urlsplit

import docker
from docker.transport.unixconn import UnixHTTPAdapter

from flowcage.seam.errors import unavailable
from flowcage.seam.text import one_line

STDOUT = 1
_HEADER = struct.Struct(">B3xI")


async def attach(api: docker.APIClient, name: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    reader, writer = await _dial(api)
    try:
        writer.write(
            f"POST /v{api.api_version}/containers/{name}/attach?stream=1&stdin=1&stdout=1&stderr=1 HTTP/1.1\r\n"
            "Host: docker\r\nConnection: Upgrade\r\nUpgrade: tcp\r\nContent-Length: 0\r\n\r\n".encode()
        )
        try:
            status = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").partition("\r\n")[0]
        except (asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            status = "the connection was closed"
        if " 101 " not in status:
            raise unavailable(f"Docker refused to attach to the container: {one_line(status)}")
    except BaseException:
        writer.transport.abort()
        raise
    return reader, writer


async def _dial(api: docker.APIClient) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    adapter, url = api.get_adapter(api.base_url), urlsplit(api.base_url)
    if isinstance(adapter, UnixHTTPAdapter):
        return await asyncio.open_unix_connection(adapter.socket_path)
    if url.scheme not in ("http", "https"):
        raise unavailable(
            "flowcage reaches Docker over unix:// and tcp:// only; for a daemon behind ssh, forward its socket "
            "with `ssh -L` and point DOCKER_HOST at that"
        )
    return await asyncio.open_connection(url.hostname, url.port, ssl=_tls(api) if url.scheme == "https" else None)


def _tls(api: docker.APIClient) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=api.verify if isinstance(api.verify, str) else None)
    # As in the rest of docker-py, which verifies only under DOCKER_TLS_VERIFY.
    if not api.verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if isinstance(api.cert, tuple):
        context.load_cert_chain(*api.cert)
    return context


class Demultiplexer:
    """Splits the attached stream into stdout and stderr. It never buffers more than one header."""

    def __init__(self) -> None:
        self._header = b""
        self._channel = 0
        self._left = 0

    def feed(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        at = 0
        while at < len(data):
            if self._left:
                piece = data[at : at + self._left]
                self._left -= len(piece)
                yield self._channel, piece
            else:
                piece = data[at : at + _HEADER.size - len(self._header)]
                self._header += piece
                if len(self._header) == _HEADER.size:
                    self._channel, self._left = _HEADER.unpack(self._header)
                    self._header = b""
            at += len(piece)
