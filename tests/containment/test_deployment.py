"""A deployment in which the host program runs in a small container of its own, and outlives hostile scripts."""

import json
import secrets
import sys

import pytest
from testcontainers.core.config import testcontainers_config
from testcontainers.core.container import DockerContainer

from flowcage.sandbox.docker import build_image
from flowcage.sandbox.ownership import owner_labels
from tests.support.containers import engine, real_daemon
from tests.support.daemon_proxy import DaemonProxy
from tests.support.images import PYTHON, import_host_image

pytestmark = [pytest.mark.docker, pytest.mark.skipif(sys.platform != "linux", reason="ships this machine's Python")]

# Less than a script may use, so the host survives only if what a script takes is not charged to it.
HOST_MEMORY_MB = 320
HOST = """
import asyncio, json, sys
from flowcage import AgentReply, DockerSandbox, Engine, Limits

async def echo(request):
    return AgentReply(text=request.prompt)

async def main(image, scripts):
    limits = Limits(memory_mb=384, cpu_seconds=4)
    async with Engine({"echo": echo}, limits=limits, sandbox=DockerSandbox(image=image)) as engine:
        results = [await engine.run(f"await agent('go'); {script}", filename="script") for script in scripts]
    print(json.dumps([result.error_code or result.value for result in results]))

asyncio.run(main(sys.argv[1], sys.argv[2:]))
"""
ENDINGS = {
    "const kept = []; for (;;) kept.push(new Uint8Array(1 << 24).fill(1))": "MEMORY_LIMIT",
    "for (;;);": "CPU_LIMIT",
    "for (;;) log('x'.repeat(1000))": "SIZE_LIMIT",
    "return Array(600_000).fill({})": "SIZE_LIMIT",
    "for (;;) await agent('x')": "AGENT_CAP",
    "return (await agent('😀' + 'x'.repeat(16e6))).length": 16_000_002,
    "return await agent('still here')": "still here",
}


@pytest.fixture
def host_image():
    name = f"flowcage-test-host-{secrets.token_hex(4)}"
    with real_daemon() as api:
        import_host_image(api, name)
        yield name
        api.remove_image(name)


@pytest.mark.timeout(300)
def test_a_host_in_a_memory_limited_container_survives_hostile_scripts(host_image, monkeypatch):
    monkeypatch.setattr(testcontainers_config, "ryuk_disabled", True)
    memory, created = f"{HOST_MEMORY_MB}m", []
    with DaemonProxy() as proxy:
        proxy.rewrite_response("create", lambda answer: created.append(answer["Id"]))
        host = DockerContainer(
            host_image,
            command=[str(PYTHON), "-c", HOST, build_image(), *ENDINGS],
            volumes=[(proxy.url.removeprefix("unix://"), "/var/run/docker.sock", "rw")],
        ).with_kwargs(
            network="none",
            mem_limit=memory,
            memswap_limit=memory,
            read_only=True,
            labels=owner_labels(),
            # Its runners are under gVisor, which would keep the host itself from the socket.
            runtime="runc" if engine() == "gvisor" else None,
        )
        # Not /tmp, which would hide a Python that was installed there.
        with host.with_tmpfs_mount("/scratch").with_env("TMPDIR", "/scratch"):
            status = host.get_wrapped_container().wait()["StatusCode"]
            output, errors = host.get_logs()
    assert (status, errors) == (0, b"")
    assert json.loads(output) == list(ENDINGS.values())
    assert len(created) >= len(ENDINGS)
    with real_daemon() as api:
        assert api.containers(all=True, filters={"id": created}) == []
