"""A container's stdin, stdout and stderr as asyncio streams.

docker-py's own attach blocks, has no timeout, and can lose the first bytes, so this module makes the requests itself.
"""

import asyncio
import json
import ssl
import struct
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import urlencode, urlsplit

import docker
from docker.transport.unixconn import UnixHTTPAdapter

from flowcage.seam.errors import unavailable
from flowcage.seam.text import one_line

STDOUT = 1
_REASON_BYTES = 4096
_REASON_SECONDS = 1
_HEADER = struct.Struct(">B3xI")


async def attach(api: docker.APIClient, name: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    # `detachKeys` is empty because Podman looks for them in the input even when there is no terminal.
    return await _upgrade(api, f"containers/{name}/attach?stream=1&stdin=1&stdout=1&stderr=1&detachKeys=")


async def start_exec(api: docker.APIClient, exec_id: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    return await _upgrade(api, f"exec/{exec_id}/start", '{"Detach":false,"Tty":false}')


async def out_of_memory(api: docker.APIClient, name: str) -> bool:
    """Wait for an out-of-memory kill in the container. Returns False if the daemon's event stream ends first."""
    query = urlencode({"since": 1, "filters": json.dumps({"container": [name], "event": ["oom"]})})
    with suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        reader, writer = await _open_connection(api)
        try:
            writer.write(f"GET /v{api.api_version}/events?{query} HTTP/1.1\r\nHost: docker\r\n\r\n".encode())
            return bool(await reader.readuntil(b'"Action":"oom"'))
        finally:
            writer.transport.abort()
    return False


async def _upgrade(
    api: docker.APIClient, path: str, body: str = ""
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    reader, writer = await _open_connection(api)
    try:
        writer.write(
            f"POST /v{api.api_version}/{path} HTTP/1.1\r\nHost: docker\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        try:
            status = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").partition("\r\n")[0]
        except (asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            status = "the connection was closed"
        if " 101 " not in status:
            raise unavailable(f"Docker refused to attach to the container: {one_line(status)}{await _reason(reader)}")
    except BaseException:
        writer.transport.abort()
        raise
    return reader, writer


async def _reason(reader: asyncio.StreamReader) -> str:
    """Read the body of a refusal. It is JSON or plain text, and has no length once the connection is hijacked."""
    said = ""
    with suppress(OSError):
        said = (await asyncio.wait_for(reader.read(_REASON_BYTES), _REASON_SECONDS)).decode(errors="replace").strip()
    with suppress(ValueError, KeyError, TypeError):
        said = str(json.loads(said[said.index("{") : said.rindex("}") + 1])["message"])
    return f" ({one_line(said, 500)})" if said else ""


async def _open_connection(api: docker.APIClient) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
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
    # This matches docker-py, which verifies the certificate only under DOCKER_TLS_VERIFY.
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
