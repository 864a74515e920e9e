"""What can be told without a cluster."""

import socket
import subprocess
import sys

import pytest
import yaml

from flowcage import WorkflowError
from flowcage.sandbox.kubernetes import KubernetesSandbox, checks
from tests.support.pods import launch_failure


@pytest.fixture
def kubeconfig(tmp_path):
    """Names a loopback port that is ours, and that refuses connections."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        config = {
            "clusters": [{"name": "c", "cluster": {"server": f"https://127.0.0.1:{unused.getsockname()[1]}"}}],
            "users": [{"name": "u", "user": {"token": "dummy"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "c",
        }
        path = tmp_path / "kubeconfig"
        path.write_text(yaml.safe_dump(config))
        yield path


def run_python(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)


def test_importing_leaves_the_extra_alone():
    done = run_python("import sys, flowcage.sandbox.kubernetes; print({'kubernetes', 'aiohttp'} & set(sys.modules))")
    assert done.stdout == "set()\n", done.stderr


def test_a_missing_extra_says_what_to_install():
    done = run_python(
        "import sys; sys.modules['kubernetes'] = None\n"
        "from flowcage.sandbox.kubernetes import KubernetesSandbox; KubernetesSandbox(image='runner')"
    )
    assert "pip install 'flowcage[kubernetes]'" in done.stderr


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("image", ""),
        ("namespace", "a/b"),
        ("namespace", "Capitals"),
        ("context", ""),
        ("image_pull_secrets", "one-secret"),
        ("node_selector", {"pool": 1}),
        ("tolerations", {"key": "not-in-a-list"}),
        ("start_timeout_ms", 0),
        ("start_timeout_ms", 3_600_000),
        ("warm", -1),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(WorkflowError, match=name) as raised:
        KubernetesSandbox(**{"image": "runner", name: value})
    assert raised.value.code == "INVALID_ARGUMENT"


async def test_a_missing_kubeconfig_is_named(tmp_path):
    sandbox = KubernetesSandbox(image="runner", kubeconfig=tmp_path / "absent")
    assert f"no kubeconfig at {tmp_path / 'absent'}" in await launch_failure(sandbox)


async def test_a_malformed_kubeconfig_is_named(kubeconfig):
    kubeconfig.write_text("clusters: [")
    sandbox = KubernetesSandbox(image="runner", kubeconfig=kubeconfig)
    assert f"cannot use the kubeconfig {kubeconfig}" in await launch_failure(sandbox)


async def test_an_unknown_context_is_named(kubeconfig):
    assert "staging" in await launch_failure(
        KubernetesSandbox(image="runner", kubeconfig=kubeconfig, context="staging")
    )


async def test_an_unreachable_server_from_the_environment_is_named(kubeconfig, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
    message = await launch_failure(KubernetesSandbox(image="runner"))
    assert "cannot reach the Kubernetes API server at https://127.0.0.1:" in message


async def test_doctor_stops_at_an_unreachable_server(kubeconfig):
    (finding,) = await checks(KubernetesSandbox(image="runner", kubeconfig=kubeconfig))
    assert (finding.name, finding.ok) == ("cluster", False)
