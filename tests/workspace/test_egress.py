"""`allow_hosts`. Connections go only to the test's own loopback servers; other addresses are only decided upon."""

import asyncio
import hashlib
import os
import select
import shutil
import socket
import ssl
import struct
import subprocess

import anyio
import pytest

from flowcage import WorkflowError
from flowcage.workspace.allowlist import Allowlist
from flowcage.workspace.egress import HostRefused, addresses_for
from flowcage.workspace.relay import _Process
from tests.support.containers import under_gvisor
from tests.support.workspaces import Stored, output

CLIENT = """
import hashlib, os, ssl, sys, urllib.request
from concurrent.futures import ThreadPoolExecutor
def fetch(url):
    try:
        body = os.urandom(3_000_000)
        answer = urllib.request.urlopen(url, body, context=ssl.create_default_context(cafile='certificate.pem')).read()
        return answer == hashlib.sha256(body).digest() * 100_000
    except OSError as error:
        return '403' in str(error) and 'refused'
print(*ThreadPoolExecutor().map(fetch, sys.argv[1:]))
"""


@pytest.fixture
async def https_port(project, tmp_path):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    files = ["-keyout", tmp_path / "key.pem", "-out", project / "certificate.pem"]
    subprocess.run(
        ["openssl", *request.split(), "subjectAltName=IP:127.0.0.1", *files], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(project / "certificate.pem", tmp_path / "key.pem")

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        body = hashlib.sha256(await reader.readexactly(3_000_000)).digest() * 100_000
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        await writer.drain()
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=context) as server:
        yield server.sockets[0].getsockname()[1]


async def test_https_reaches_a_listed_host_and_every_refusal_is_reported(kind, project, https_port):
    (project / "client.py").write_text(CLIENT)
    with socket.create_server(("127.0.0.1", 0)) as unlisted:
        other, listed = unlisted.getsockname()[1], f"127.0.0.1:{https_port}"
        setup = f"python3 client.py https://{listed} >/tmp/setup"
        stored = Stored(kind(project, allow_hosts=[listed, f"localhost:{other}"], setup=setup))
        async with stored.attempt() as copy:
            if under_gvisor(stored.workspace):
                with pytest.raises(WorkflowError, match="allow_hosts needs two containers on one loopback"):
                    await copy.start()
                pytest.xfail("allow_hosts is refused under gVisor")
            assert await output(copy, "cat /tmp/setup") == "True"
            assert await output(copy, f"python3 client.py {f'https://{listed} ' * 3}") == "True True True"
            refused = await output(copy, f"python3 client.py https://127.0.0.1:{other} https://localhost:{other}")
            assert refused == "refused refused"
            await copy.run(f"python3 client.py http://{listed}/plain")
            assert (await copy.run(f"echo >/dev/tcp/127.0.0.1/{https_port}")).exit_code == 1
            await copy.run("kill -9 -1")
            with anyio.fail_after(30):
                while await output(copy, f"python3 client.py https://{listed}") != "True":
                    pass
        assert not select.select([unlisted], [], [], 0)[0]
    reasons = sorted(warning.rpartition(": ")[2][:20] for warning in stored.warnings)
    assert reasons == ["it is at the private", "it is not in allow_h", "only HTTPS is allowe"]


JAVA = "class A { public static void main(String[] a) throws Exception { new java.net.URL(a[0]).openStream(); } }"


def node_has_proxies():
    return shutil.which("node") and b"--use-env-proxy" in subprocess.run(["node", "--help"], capture_output=True).stdout


@pytest.mark.parametrize(
    ("command", "is_installed"),
    [
        pytest.param(f"echo '{JAVA}' >/tmp/A.java; java /tmp/A.java", lambda: shutil.which("javac"), id="java"),
        pytest.param("node -e 'fetch(process.argv[1])'", node_has_proxies, id="node"),
    ],
)
async def test_a_runtime_that_passes_over_https_proxy_is_told_in_its_own_way(
    bubblewrap, project, command, is_installed
):
    if not is_installed():
        pytest.skip("needs a JDK, or Node 22.21")
    with socket.create_server(("127.0.0.1", 0)) as unlisted:
        target = f"127.0.0.1:{unlisted.getsockname()[1]}"
        stored = Stored(bubblewrap(project, allow_hosts=["127.0.0.1:1"]))
        async with stored.attempt() as copy:
            await copy.run(f"{command} https://{target}")
    assert stored.warnings == [f"the workspace was refused {target}: it is not in allow_hosts"]


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "100.100.100.200", "224.0.0.1"),
        *("169.254.169.254", "168.63.129.16", "::1", "::", "fe80::1", "fd00:ec2::254", "fec0::1", "::7f00:1"),
        *("::ffff:127.0.0.1", "64:ff9b::a9fe:a9fe", "2002:a00:1::"),
    ],
)
def test_a_listed_name_does_not_open_a_private_address(address):
    assert not Allowlist(["example.com"]).allows_address(address, 443)


def test_what_a_list_allows():
    allowlist = Allowlist(["Example.com.", "*.cdn.example", "10.0.0.5:8443", "[fd00:0::5]"])
    assert all(allowlist.allows_name(host, 443) for host in ("example.com", "a.b.cdn.example", "fd00::5"))
    assert not any(
        allowlist.allows_name(host, 443) for host in ("a.example.com", "evilcdn.example", "cdn.example", "10.0.0.5")
    )
    assert not allowlist.allows_name("example.com", 22)
    assert all(
        allowlist.allows_address(*target) for target in (("10.0.0.5", 8443), ("8.8.8.8", 443), ("2606:4700::1", 443))
    )
    assert not allowlist.allows_address("10.0.0.5", 443)


@pytest.mark.parametrize(
    "line", ["CONNECT secret.example.invalid:443 HTTP/1.1", "CONNECT a@example.com:443", "", "CONNECT"]
)
async def test_an_unlisted_name_is_not_even_looked_up(line, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it was looked up"))
    with pytest.raises(HostRefused):
        await addresses_for(Allowlist(["example.com"]), line)


@pytest.mark.parametrize(
    "frames",
    [[(1, 1, 0), (1, 1, 0)], [(2, 1, 2**31)], [(1, 1, 0), (3, 1, 0)], [(1, 1, 0)] + [(2, 1, 1)] * 20],
    ids=["opened twice", "huge", "unearned credit", "over its window"],
)
async def test_a_relay_that_breaks_the_rules_is_cut_off(frames):
    relay = _Process({}, print)
    with open(os.devnull) as relay.stream:  # noqa: PTH123
        relay.received(1, b"".join(struct.pack(">BII", *frame) + b"x" * (frame[2] == 1) for frame in frames))
        assert relay.finished.done()
        await relay.aclose()


async def test_a_frame_that_is_too_long_is_not_acted_on_even_if_it_has_all_come():
    relay = _Process({}, print)
    relay.received(1, struct.pack(">BII", 1, 1, 65537) + bytes(65537))
    assert (relay.finished.done(), relay._connections) == (True, {})
