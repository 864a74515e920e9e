"""The workers' manifests, with the image of deploy/Dockerfile, on the real cluster."""

import re
import tomllib
from contextlib import closing

import pytest
import yaml

from flowcage import Runs
from tests.support.cluster.control import MANIFESTS, eventually
from tests.support.errands import SCRIPT, Errands, provider_table
from tests.support.images import postgres_image, worker_image

pytestmark = [pytest.mark.opt_in("kubernetes"), pytest.mark.timeout(900, func_only=True)]

HERE = ("--namespace", "flowcage-workers")
DEPLOYMENT = ("deployment/flowcage-worker", *HERE)


@pytest.fixture
def database(cluster):
    """Its URL inside the cluster, and outside."""
    variables = ["--env=POSTGRES_USER=flowcage", "--env=POSTGRES_PASSWORD=dummy"]
    cluster.kubectl("run", "database", f"--image={cluster.load(postgres_image())}", *variables)
    cluster.kubectl("wait", "pod/database", "--for=condition=Ready", "--timeout=120s")
    eventually(lambda: "ready to accept" in cluster.kubectl("logs", "database"))
    address = cluster.get("pod", "database")["status"]["podIP"]
    with cluster.relay(to=(address, 5432)) as relay:
        yield [f"postgresql://flowcage:dummy@{place}/flowcage" for place in (address, f"127.0.0.1:{relay.port}")]
    cluster.kubectl("delete", "pod", "database", "--now")


@pytest.fixture
def namespace(cluster):
    """The runners'."""
    return cluster.new_namespace()


@pytest.fixture
def workers(cluster, database, namespace):
    """As docs/deploy.md sets them up, but for the images, the children and a shorter drain."""
    rendered = cluster.kubectl("kustomize", MANIFESTS / "workers").replace(": flowcage\n", f": {namespace}\n")
    rendered = re.sub(r"\S+/flowcage-worker:\S+", cluster.load(worker_image()), rendered)
    rendered = re.sub(r'[^"]+/flowcage-runner:[^"]+', cluster.image, rendered)
    objects = {each["kind"]: each for each in yaml.safe_load_all(rendered.replace("seconds=120", "seconds=30"))}
    files = objects["ConfigMap"]["data"]
    files["flowcage.toml"] = provider_table(database[0]) + files["flowcage.toml"].replace(".main]", ".shipped]")
    files["flowcage.toml"] += f"namespace = '{namespace}'"
    assert list(tomllib.loads(files["flowcage.toml"])["providers"]) == ["main", "shipped"]
    cluster.apply(*objects.values())
    secrets = [f"--from-literal=FLOWCAGE_STORE={database[0]}", "--from-literal=DEEPSEEK_API_KEY=dummy"]
    cluster.kubectl("create", "secret", "generic", "flowcage-worker", *HERE, *secrets)
    cluster.kubectl("rollout", "status", *DEPLOYMENT, "--timeout=300s")
    yield
    cluster.kubectl("delete", "namespace", HERE[1])


def pods(cluster):
    return {pod["metadata"]["name"]: pod for pod in cluster.get("pods", *HERE)["items"]}


async def test_runs_survive_a_rolling_restart(cluster, database, namespace, workers):
    old = pods(cluster)
    doctor = cluster.kubectl("exec", *DEPLOYMENT, "--", "flowcage", "doctor", "--config=/etc/flowcage/flowcage.toml")
    assert "shipped has what it needs" in doctor

    names = ["a", "b", "c", "slow"]
    with closing(Errands(database[1])) as errands:
        errands.hold(*(f"{name} during" for name in names))
        async with Runs(database[1]) as runs:
            records = [
                await runs.submit(SCRIPT, args=[f"{name} {when}" for when in ("before", "during", "after")])
                for name in names
            ]
            owners = {name: errands.await_call(f"{name} during") for name in names}
            cluster.kubectl("rollout", "restart", *DEPLOYMENT)
            # Each of these children ends within its worker's drain. The slow one outlasts it.
            waiting = {"a", "b", "c"}

            def release_those_of_draining_workers():
                for owner in {owners[name] for name in waiting}:
                    if "draining" in cluster.kubectl("logs", owner, *HERE):
                        for name in [name for name in waiting if owners[name] == owner]:
                            errands.release(f"{name} during")
                            waiting.remove(name)
                return not waiting

            eventually(release_those_of_draining_workers, 300)
            cluster.kubectl("rollout", "status", *DEPLOYMENT, "--timeout=300s")
            eventually(lambda: not old.keys() & pods(cluster).keys(), 200)
            errands.release("slow during")
            values = [(await runs.wait(record.id)).value for record in records]
            events = [event for record in records async for event in runs.events(record.id)]

        assert values == [[f"{name} {when}".upper() for when in ("before", "during", "after")] for name in names]
        for name in names:
            (before,), during, (after,) = (errands.hosts(f"{name} {when}") for when in ("before", "during", "after"))
            assert before == during[0] != after
            # It may have moved to the other old worker first.
            assert len(during) in ((2, 3) if name == "slow" else (1,))
    # Every move was a hand-over, and none waited for a lease to run out.
    moves = [event.type for event in events if event.type in ("workflow/suspended", "workflow/continued")]
    assert moves == ["workflow/suspended", "workflow/continued"] * max(len(names), len(moves) // 2)
    new = pods(cluster)
    assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in new.values()] == [0, 0]
    # Only the new workers' pools are left.
    eventually(lambda: [pod["status"]["phase"] for pod in cluster.pods(namespace)] == ["Running"] * 4)
