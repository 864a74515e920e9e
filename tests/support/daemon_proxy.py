"""A proxy in front of the local Docker socket, so that a test can break its own connection and nobody else's.

    with DaemonProxy() as proxy:
        monkeypatch.setenv("DOCKER_HOST", proxy.url)
        proxy.rewrite_response("info", lambda info: info | {"SecurityOptions": []})
        create = proxy.hold("create")

It runs on a thread of its own, so it serves blocking code, any event loop and child processes alike.
"""

import asyncio
import json
import re
import tempfile
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

import docker

_OPERATIONS = {
    "version": r"GET /version",
    "info": r"GET /info",
    "image": r"GET /images/.+/json",
    "build": r"POST /build",
    "list": r"GET /containers/json",
    "create": r"POST /containers/create",
    "inspect": r"GET /containers/[^/]+/json",
    "attach": r"POST /containers/[^/]+/attach",
    "start": r"POST /containers/[^/]+/start",
    "remove": r"DELETE /containers/[^/]+",
}


@dataclass(eq=False)
class Request:
    method: str
    target: str

    @property
    def operation(self):
        line = f"{self.method} {re.sub(r'^/v[0-9.]+', '', self.target.partition('?')[0])}"
        return next((name for name, pattern in _OPERATIONS.items() if re.fullmatch(pattern, line)), line)


@dataclass
class Hold:
    """Keeps one operation's requests, or their responses, waiting until `release()`."""

    arrived: Future = field(default_factory=Future)
    released: Future = field(default_factory=Future)

    async def reached(self):
        await asyncio.shield(asyncio.wrap_future(self.arrived))

    def release(self):
        if not self.released.done():
            self.released.set_result(None)


class DaemonProxy:
    """Listens on a Unix socket, or on loopback with `tcp=True`. `tls` is a server's `ssl.SSLContext`."""

    def __init__(self, *, tcp=False, tls=None):
        with docker.from_env().api as api:
            self._daemon_socket = api.get_adapter(api.base_url).socket_path
        self._tcp, self._tls = tcp or tls is not None, tls
        self.requests = []
        """Every request so far, in order."""
        self.in_flight = []
        self.connections = 0
        """Refused ones included."""
        self._holds = {}
        self._rewrites = {}
        self._refusing = False
        self._handlers = set()

    def __enter__(self):
        listening = Future()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(listening)], name="daemon-proxy")
        self._thread.start()
        self.url = listening.result(30)
        return self

    def __exit__(self, *exc_info):
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def count(self, operation):
        return sum(request.operation == operation for request in self.requests)

    def hold(self, operation, *, response=False):
        """Stop `operation` before the daemon sees it or, with `response`, after the daemon has done it."""
        self._holds[operation, response] = Hold()
        return self._holds[operation, response]

    def rewrite_request(self, operation, change):
        """`change` gets the JSON body, and returns another or edits it in place."""
        self._rewrites[operation, False] = change

    def rewrite_response(self, operation, change):
        self._rewrites[operation, True] = change

    def cut(self, *, refuse=False):
        """Drop every open connection. With `refuse`, drop new ones too, like a daemon that has stopped."""
        self._refusing = refuse
        self._on_loop(lambda: [handler.cancel() for handler in self._handlers])

    def freeze(self):
        """Keep accepting connections, and pass no byte either way."""
        self._on_loop(self._flowing.clear)

    def restore(self):
        """Undo `freeze()` and `cut(refuse=True)`."""
        self._refusing = False
        self._on_loop(self._flowing.set)

    def _on_loop(self, action):
        async def act():
            action()

        asyncio.run_coroutine_threadsafe(act(), self._loop).result()

    async def _serve(self, listening):
        self._loop = asyncio.get_running_loop()
        self._closing, self._flowing = asyncio.Event(), asyncio.Event()
        self._flowing.set()
        with tempfile.TemporaryDirectory(prefix="proxy-") as folder:
            if self._tcp:
                server = await asyncio.start_server(self._handle, "127.0.0.1", ssl=self._tls)
                listening.set_result(f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}")
            else:
                server = await asyncio.start_unix_server(self._handle, f"{folder}/docker.sock")
                listening.set_result(f"unix://{folder}/docker.sock")
            await self._closing.wait()
            server.close()

    async def _handle(self, reader, writer):
        self.connections += 1
        self._handlers.add(asyncio.current_task())
        try:
            if not self._refusing:
                await self._exchange(reader, writer)
        except (OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            writer.transport.abort()
        finally:
            self._handlers.remove(asyncio.current_task())
            writer.close()

    async def _exchange(self, from_client, to_client):
        first_line, headers = await _read_head(from_client)
        request = Request(*first_line.split()[:2])
        body = await from_client.readexactly(int(headers.get("content-length", 0)))
        self.requests.append(request)
        self.in_flight.append(request)
        to_daemon = None
        try:
            await self._pass(request, response=False)
            from_daemon, to_daemon = await asyncio.open_unix_connection(self._daemon_socket)
            if "upgrade" not in headers:
                # One request to a connection, so that a response ends where its connection does.
                headers["connection"] = "close"
            if change := self._rewrites.get((request.operation, False)):
                body = _rewritten(body, change, headers)
            change = self._rewrites.get((request.operation, True))
            # HTTP/1.0 has no chunks to undo.
            to_daemon.write(_head(first_line.replace("HTTP/1.1", "HTTP/1.0") if change else first_line, headers) + body)
            status, headers = await _read_head(from_daemon)
            await self._pass(request, response=True)
            body = b""
            if change and " 20" in status:
                body = _rewritten(await from_daemon.read(), change, headers)
            to_client.write(_head(status, headers) + body)
            upward = asyncio.create_task(self._pipe(from_client, to_daemon))
            try:
                await self._pipe(from_daemon, to_client)
            finally:
                upward.cancel()
        finally:
            self.in_flight.remove(request)
            if to_daemon is not None:
                to_daemon.transport.abort()

    async def _pass(self, request, *, response):
        if hold := self._holds.get((request.operation, response)):
            if not hold.arrived.done():
                hold.arrived.set_result(request)
            await asyncio.shield(asyncio.wrap_future(hold.released))
        await self._flowing.wait()

    async def _pipe(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                await self._flowing.wait()
                writer.write(data)
                await writer.drain()
        await self._flowing.wait()
        writer.close()


async def _read_head(reader):
    first_line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").strip().split("\r\n")
    return first_line, {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


def _head(first_line, headers):
    return "\r\n".join([first_line, *(f"{name}: {value}" for name, value in headers.items()), "", ""]).encode("latin-1")


def _rewritten(body, change, headers):
    data = json.loads(body)
    changed = change(data)
    body = json.dumps(data if changed is None else changed).encode()
    headers["content-length"] = len(body)
    return body
