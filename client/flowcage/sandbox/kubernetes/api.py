"""The client for the API server, with its credentials. Importing this module needs the `kubernetes` extra.

Requests use aiohttp directly: the library's generated client takes seconds and over 100 MB to import, and its
WebSocket ignores a kubeconfig's proxy and TLS server name.
"""

import asyncio
import base64
import json
import os
import random
import ssl
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from kubernetes.aio.client.configuration import Configuration
from kubernetes.aio.client.rest import RESTClientObject
from kubernetes.aio.config import incluster_config, kube_config

from flowcage.sandbox.kubernetes.errors import Permission, Refused, Unreachable, forbidden
from flowcage.sandbox.kubernetes.pod import HostPod, Json
from flowcage.sandbox.kubernetes.stream import ExecStream
from flowcage.seam.errors import describe, unavailable
from flowcage.seam.text import one_line

# Tokens rotate, but a credential plugin is too slow to run for every pod.
_FRESH_SECONDS = 60
_PLUGIN_SECONDS = 30

_REQUEST_SECONDS = 30
_ATTEMPTS = 6
_LONGEST_RETRY_AFTER = 30
_PAGE_SIZE = 500
_EXEC_PROTOCOL = "v5.channel.k8s.io"


@dataclass(frozen=True)
class Credentials:
    server: str
    tls: ssl.SSLContext
    tls_server_name: str | None
    proxy: str | None = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    host_pod: HostPod | None
    loaded_at: float = field(default_factory=time.monotonic)


class CredentialCache:
    """Caches credentials briefly. Several event loops may share it, so it loads in a thread, under a thread lock."""

    def __init__(self, kubeconfig: Path | None, context: str | None) -> None:
        self._kubeconfig = kubeconfig
        self._context = context
        self._lock = threading.Lock()
        self._latest: Credentials | None = None

    async def get(self) -> Credentials:
        return self._fresh() or await asyncio.to_thread(self._reload)

    def invalidate(self, rejected: Credentials) -> None:
        if self._latest is rejected:
            self._latest = None

    def _fresh(self) -> Credentials | None:
        latest = self._latest
        return latest if latest and time.monotonic() - latest.loaded_at < _FRESH_SECONDS else None

    def _reload(self) -> Credentials:
        with self._lock:
            self._latest = credentials = self._fresh() or _load(self._kubeconfig, self._context)
            return credentials


def _load(kubeconfig: Path | None, context: str | None) -> Credentials:
    paths = str(kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config")
    found = any(Path(os.path.expanduser(path)).is_file() for path in paths.split(os.pathsep))
    # A kubeconfig that was asked for is never replaced by another identity.
    asked_for = kubeconfig or context or os.environ.get("KUBECONFIG")
    in_cluster = not found and not asked_for and incluster_config.SERVICE_HOST_ENV_NAME in os.environ
    if not found and not in_cluster:
        raise unavailable(
            f"there is no kubeconfig at {paths}: set kubeconfig or KUBECONFIG to one, "
            "or run in a pod with neither those nor a context set",
        )
    configuration = Configuration()
    try:
        if in_cluster:
            incluster_config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
        else:
            loading = kube_config.load_kube_config(  # type: ignore[no-untyped-call]
                paths, context, configuration, persist_config=False
            )
            asyncio.run(asyncio.wait_for(loading, _PLUGIN_SECONDS))
        authorization = configuration.api_key.get("BearerToken", "").strip()
        return Credentials(
            server=configuration.host,
            tls=RESTClientObject(configuration).ssl_context,
            tls_server_name=configuration.tls_server_name,
            proxy=configuration.proxy or _proxy_from_environment(configuration.host),
            headers={"Authorization": authorization} if authorization else {},
            host_pod=_pod_bound_to(authorization) if in_cluster else None,
        )
    except Exception as error:  # The loader raises many types: for YAML, TLS, missing keys, a plugin's timeout.
        source = "this pod's service account (is its token mounted?)" if in_cluster else f"the kubeconfig {paths}"
        raise unavailable(f"cannot use {source}: {one_line(describe(error), 500)}") from error


def _proxy_from_environment(server: str) -> str | None:
    address = urlsplit(server)
    return None if proxy_bypass(address.hostname or "") else getproxies().get(address.scheme)


def _pod_bound_to(token: str) -> HostPod | None:
    """Read this pod's identity from its token. Its host name may be anything, and does not give the uid."""
    claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "==")).get("kubernetes.io", {})
    if "pod" not in claims:
        return None
    return HostPod(namespace=claims["namespace"], name=claims["pod"]["name"], uid=claims["pod"]["uid"])


class Api:
    """Connections to one namespace, bound to the running event loop. Every failure is a `WorkflowError`."""

    def __init__(self, credentials: CredentialCache, namespace: str) -> None:
        self.credentials = credentials
        self.namespace = namespace
        self._objects = f"/api/v1/namespaces/{namespace}"
        self._pods = f"{self._objects}/pods"
        # `trust_env` stays off: besides reading the proxy, it would send a password from ~/.netrc.
        self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_REQUEST_SECONDS))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._session.close()

    async def version(self) -> str:
        return str((await self._call("GET", "/version", Permission("get", "/version")))["gitVersion"])

    async def create(self, resource: str, manifest: Json, *, dry_run: bool = False) -> Json:
        params = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        path = f"{self._objects}/{resource}"
        return await self._call("POST", path, Permission("create", resource), params=params, json=manifest)

    async def delete(self, resource: str, name: str) -> bool:
        """Delete an object at once. Returns False if it was already gone."""
        return await self._change("delete", resource, name, json={"gracePeriodSeconds": 0}) is not None

    async def set_labels(self, resource: str, name: str, labels: Mapping[str, str | None]) -> Json | None:
        """Set labels, and remove those given as `None`. Returns the object, or `None` if there is none."""
        patch = json.dumps({"metadata": {"labels": labels}}).encode()
        body = aiohttp.BytesPayload(patch, content_type="application/merge-patch+json")
        return await self._change("patch", resource, name, data=body)

    async def _change(self, verb: str, resource: str, name: str, **options: Any) -> Json | None:
        path = f"{self._objects}/{resource}/{name}"
        try:
            return await self._call(verb.upper(), path, Permission(verb, resource), **options)
        except Refused as refusal:
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    async def each(self, resource: str, *, group: str = "", labels: str = "") -> AsyncIterator[Json]:
        """Yield the namespace's objects of one kind, fetching a page at a time."""
        path = f"{f'/apis/{group}' if group else '/api'}/v1/namespaces/{self.namespace}/{resource}"
        params = {"labelSelector": labels, "limit": _PAGE_SIZE}
        while True:
            page = await self._call("GET", path, Permission("list", resource), params=params)
            for item in page["items"]:
                yield item
            if not page["metadata"].get("continue"):
                return
            params["continue"] = page["metadata"]["continue"]

    async def follow_pod(self, name: str, until: Callable[[Json | None], bool]) -> None:
        """Call `until` with each state of the pod, or with `None` once it is gone, until it returns true."""
        only = {"fieldSelector": f"metadata.name={name}"}
        while True:
            listed = await self._call("GET", self._pods, Permission("list", "pods"), params=only)
            if until(listed["items"][0] if listed["items"] else None):
                return
            since = {"watch": "true", "resourceVersion": listed["metadata"]["resourceVersion"]}
            # A watch may be cut at any time. If the server is really gone, the next list says so.
            with suppress(Unreachable):
                async with self._request("GET", self._pods, Permission("watch", "pods"), params=only | since) as watch:
                    async for line in watch.content:
                        event = json.loads(line)
                        if event["type"] == "ERROR":
                            break
                        if until(event["object"]) or (event["type"] == "DELETED" and until(None)):
                            return
            await asyncio.sleep(random.uniform(0.1, 0.5))

    async def allows(self, permission: Permission) -> bool:
        resource, _, subresource = permission.resource.partition("/")
        action = {
            "namespace": self.namespace,
            "group": permission.group,
            "verb": permission.verb,
            "resource": resource,
            "subresource": subresource,
        }
        review = await self._call(
            "POST",
            "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
            Permission("create", "selfsubjectaccessreviews"),
            json={"spec": {"resourceAttributes": action}},
        )
        return bool(review["status"]["allowed"])

    async def exec(self, name: str, container: str, command: Sequence[str]) -> ExecStream:
        params = {"container": container, "command": command, "stdin": "true", "stdout": "true", "stderr": "true"}
        credentials = await self.credentials.get()
        try:
            socket = await self._session.ws_connect(
                f"{credentials.server}{self._pods}/{name}/exec",
                params=params,
                protocols=[_EXEC_PROTOCOL],
                **_connection_options(credentials),
            )
        except aiohttp.WSServerHandshakeError as error:
            raise await self._exec_refusal(error.status) from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unreachable(credentials.server, describe(error)) from error
        return ExecStream(socket)

    async def _exec_refusal(self, status: int) -> Refused:
        # aiohttp drops the body of a refused handshake, so find the missing permission by asking for each.
        if status == HTTPStatus.FORBIDDEN:
            for permission in (Permission("get", "pods/exec"), Permission("create", "pods/exec")):
                if not await self.allows(permission):
                    return Refused(status, forbidden(permission, self.namespace))
        return Refused(
            status,
            f"exec into the pod was refused (HTTP {status}): it needs Kubernetes 1.30 or later, "
            "a proxy that passes WebSockets, and no admission policy against exec",
        )

    async def _call(self, method: str, path: str, permission: Permission, **options: Any) -> Json:
        async with self._request(method, path, permission, **options) as response:
            body: Json = await response.json()
            return body

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, permission: Permission, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        for attempt in range(1, _ATTEMPTS + 1):
            credentials = await self.credentials.get()
            url = credentials.server + path
            try:
                async with self._session.request(method, url, **options, **_connection_options(credentials)) as reply:
                    if reply.ok:
                        yield reply
                        return
                    refusal = Refused.from_reply(reply.status, await reply.read(), permission, self.namespace)
            except (aiohttp.ClientError, TimeoutError) as error:
                raise Unreachable(credentials.server, describe(error)) from error
            if reply.status == HTTPStatus.UNAUTHORIZED and attempt == 1:
                self.credentials.invalidate(credentials)
            # The server is shedding load, or lost a race to update the quota. It did nothing, so a retry is safe.
            elif reply.status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.CONFLICT) and attempt < _ATTEMPTS:
                await asyncio.sleep(_retry_delay(attempt, reply.headers.get("Retry-After", "")))
            else:
                raise refusal


def _retry_delay(attempt: int, retry_after: str) -> float:
    asked = min(int(retry_after), _LONGEST_RETRY_AFTER) if retry_after.isdecimal() else 0
    return max(0.1 * 2.0**attempt, asked) * random.uniform(1, 2)


def _connection_options(credentials: Credentials) -> dict[str, Any]:
    return {
        "headers": credentials.headers,
        "ssl": credentials.tls,
        "server_hostname": credentials.tls_server_name,
        "proxy": credentials.proxy,
    }
