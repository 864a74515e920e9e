import re
import secrets
import subprocess
from contextlib import closing

import docker
import pytest

from flowcage.sandbox.docker import build_image
from flowcage.sandbox.ownership import MACHINE_LABEL, PID_LABEL, owner_labels
from tests.support.containers import engine
from tests.support.daemon_proxy import DaemonProxy

LIMITS = ("round trip", "memory limit", "CPU limit", "time limit")
LOCKS = ("privileges", "file system", "network", "process limit")


def verdicts(done):
    return {line[6:22].strip(): line[:4].strip() for line in done.stdout.splitlines() if not line.startswith(" ")}


@pytest.fixture
def api():
    with closing(docker.from_env()) as client:
        yield client.api


@pytest.mark.slow
@pytest.mark.docker
def test_doctor_on_a_healthy_daemon(cli):
    done = cli("doctor")
    assert verdicts(done) == dict.fromkeys(("store", "daemon", "image", *LOCKS, *LIMITS), "ok"), done.stdout
    assert done.returncode == 0
    assert {"docker": "Docker", "podman": "Podman", "gvisor": "with gVisor"}[engine()] in done.stdout


@pytest.mark.slow
@pytest.mark.docker
@pytest.mark.parametrize(
    ("dropped", "failures"),
    [
        ({"Memory": 0, "MemorySwap": 0, "PidsLimit": -1}, {"process limit": "forking", "memory limit": "did not stop"}),
        ({"Tmpfs": {"/scratch": "rw,mode=1777"}}, {"file system": "/scratch", "round trip": "not locked"}),
    ],
    ids=["limits", "folder"],
)
def test_doctor_catches_what_the_daemon_only_claims(cli, dropped, failures):
    asked_for = {}

    def drop(config):
        asked_for.update(config["HostConfig"])
        return config | {"HostConfig": config["HostConfig"] | dropped}

    with DaemonProxy() as proxy:
        proxy.rewrite_request("create", drop)
        proxy.rewrite_response("inspect", lambda found: found | {"HostConfig": asked_for})
        done = cli("doctor", env={"DOCKER_HOST": proxy.url})
    failed = {name for name, verdict in verdicts(done).items() if verdict == "FAIL"}
    assert (done.returncode, failed) == (1, set(failures)), done.stdout
    assert all(re.search(f"{name} .*{words}", done.stdout) for name, words in failures.items())
    assert "fix: " in done.stdout


@pytest.mark.slow
def test_doctor_without_a_daemon_or_a_key_tries_the_fallback(cli, tmp_path):
    cli.write("flowcage.toml", "[providers.main]\nmodel = 'deepseek:chat'")
    done = cli("doctor", env={"DOCKER_HOST": f"unix://{tmp_path}/none"})
    expected = {"provider": "FAIL", "store": "ok", "daemon": "FAIL", "sandbox": "?", **dict.fromkeys(LIMITS, "ok")}
    assert (done.returncode, verdicts(done)) == (1, expected), done.stdout
    assert "start Docker" in done.stdout
    assert "DEEPSEEK_API_KEY" in done.stdout


def test_doctor_refuses_a_linked_store_as_a_run_would(cli, tmp_path):
    (tmp_path / "clone/.git").mkdir(parents=True)
    store = tmp_path / "clone/runs.db"
    store.symlink_to(tmp_path / "elsewhere.db")
    cli.write(cli.user_config, "[sandbox.kubernetes]\nimage = 'runner:1'\nkubeconfig = 'missing'")
    done = cli("doctor", env={"FLOWCAGE_STORE": str(store)})
    assert (verdicts(done)["store"], "is a link" in done.stdout) == ("FAIL", True)


def test_doctor_with_no_cluster(cli):
    cli.write(cli.user_config, "[sandbox.kubernetes]\nimage = 'runner:1'\nkubeconfig = 'missing'")
    done = cli("doctor")
    assert (done.returncode, verdicts(done)) == (1, {"store": "ok", "cluster": "FAIL"})


@pytest.mark.slow
@pytest.mark.docker
def test_an_image_built_under_a_tag_serves_runs(cli, api):
    tag = f"flowcage-test:{secrets.token_hex(4)}"
    cli.write("settings.toml", f"[sandbox.docker]\nimage = '{tag}'")
    cli.write("a.js", "return 1")
    assert f"flowcage image build --tag {tag}" in cli("doctor", "--config", "settings.toml").stdout
    built = cli("image", "build", "--tag", tag)
    try:
        assert built.stdout == f"{tag}\n"
        assert "step 1" in built.stderr.lower()
        assert cli("run", "a.js", "--dry-run", "--config", "settings.toml").value == 1
    finally:
        api.remove_image(tag, noprune=True)


@pytest.mark.docker
def test_prune_removes_what_a_dead_host_left(cli, api, tmp_path, monkeypatch):
    # The hosts that other tests kill leave temporary folders, which would be listed too.
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    cli.env["XDG_CACHE_HOME"] = str(tmp_path)
    with subprocess.Popen(["true"]) as dead:
        pass
    name = f"flowcage-test-{secrets.token_hex(4)}"
    # Only the command under test is shown its dead owner, or any other test's engine might sweep it first.
    api.create_container(build_image(), ["true"], name=name, labels={MACHINE_LABEL: "elsewhere"})
    labels = owner_labels() | {PID_LABEL: str(dead.pid)}
    try:
        with DaemonProxy() as proxy:
            proxy.rewrite_response(
                "list", lambda found: [each | {"Labels": labels} for each in found if each["Names"] == [f"/{name}"]]
            )
            assert cli("prune", env={"DOCKER_HOST": proxy.url}).stdout == f"removed {name}\n"
        assert api.containers(all=True, filters={"name": name}) == []
    finally:
        for left in api.containers(all=True, filters={"name": name}):
            api.remove_container(left["Id"])
