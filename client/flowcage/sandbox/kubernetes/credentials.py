"""Where the cluster is, and who we are there."""

import asyncio
import base64
import json
import os
import ssl
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from kubernetes.aio.client.configuration import Configuration
from kubernetes.aio.client.rest import RESTClientObject
from kubernetes.aio.config import incluster_config, kube_config

from flowcage.sandbox.kubernetes.pod import HostPod
from flowcage.seam.errors import describe, unavailable
from flowcage.seam.text import one_line

# Tokens rotate, but a credential plugin is too slow to run for every pod.
_FRESH_SECONDS = 60
_PLUGIN_SECONDS = 30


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

    def forget(self, rejected: Credentials) -> None:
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
