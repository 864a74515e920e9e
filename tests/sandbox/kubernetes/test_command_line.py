"""The real command, with the settings that docs/deploy.md describes."""

from tests.support.cli import Cli
from tests.support.pods import on_the_cluster

pytestmark = on_the_cluster


def test_doctor_run_and_prune_use_the_cluster(cluster, namespace, tmp_path):
    cli = Cli(tmp_path)
    settings = {"image": cluster.image, "namespace": namespace, "kubeconfig": cluster.kubeconfig(namespace)}
    cli.write("flowcage.toml", "[sandbox.kubernetes]\n" + "".join(f'{key} = "{settings[key]}"\n' for key in settings))
    cli.write("hello.js", "return await agent('from a pod')")
    on_it = ["--config", "flowcage.toml", "--sandbox", "kubernetes"]
    # With Docker out of reach, only the cluster can have served.
    no_docker = {"DOCKER_HOST": f"unix://{tmp_path}/absent.sock"}

    doctor = cli("doctor", *on_it, env=no_docker)
    assert doctor.returncode == 0, doctor
    assert "network policy" in doctor.stdout
    assert cli("run", "hello.js", "--agent-command", "cat", *on_it, env=no_docker).value == "from a pod"
    assert cli("prune", *on_it, env=no_docker).returncode == 0
    assert cluster.pods(namespace) == []
