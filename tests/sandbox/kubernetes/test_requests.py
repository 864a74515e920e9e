"""What the host's requests carry, against a stand-in for the API server on loopback."""

import asyncio

import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from flowcage import KubernetesSandbox


@pytest.fixture
async def server(tmp_path, monkeypatch):
    """Gives each of `server.replies`, then an empty list of pods. KUBECONFIG names it."""

    async def answer(request):
        server.requests.append(request)
        return server.replies.pop(0) if server.replies else web.json_response({"items": [], "metadata": {}})

    async with RawTestServer(answer, host="127.0.0.1") as server:
        server.requests, server.replies, server.origin = [], [], f"http://127.0.0.1:{server.port}"
        config = {
            "clusters": [{"name": "c", "cluster": {"server": server.origin}}],
            "users": [{"name": "u", "user": {"token": "dummy"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "c",
        }
        (tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


async def test_netrc_is_not_used(server, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login anonymous password dummy")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    await KubernetesSandbox(image="runner").prune()
    assert [request.headers["Authorization"] for request in server.requests] == ["Bearer dummy"]


async def test_the_environments_proxy_is_used_unless_the_server_is_exempt(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.origin)
    await KubernetesSandbox(image="runner").prune()
    monkeypatch.setenv("no_proxy", "")
    await KubernetesSandbox(image="runner").prune()
    # A proxy is asked for a whole URL.
    assert [request.raw_path.startswith("http://") for request in server.requests] == [False, True]


async def test_retry_after_is_honoured(server, monkeypatch):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: (waits.append(seconds), sleep(0))[1])
    server.replies.append(web.Response(status=429, headers={"Retry-After": "8"}))
    assert await KubernetesSandbox(image="runner").prune() == []
    assert 8 <= max(waits) <= 16
