"""The runner's image as a testcontainers class."""

from typing import Self

from testcontainers.core.container import DockerContainer
from testcontainers.core.labels import create_labels

from flowcage.sandbox.docker.daemon import explained
from flowcage.sandbox.docker.hardening import adapt_to_daemon, container_config, verify_container, verify_daemon
from flowcage.sandbox.docker.image import build_image
from flowcage.seam.limits import Limits


class RunnerContainer(DockerContainer):
    """An idle runner, locked exactly as `DockerSandbox` locks it. Look around in it with `exec()`.

    It pulls nothing and starts no Ryuk: if the tests are killed, `flowcage prune` or the next engine removes it.
    """

    def __init__(self, image: str | None = None, *, limits: Limits | None = None, runtime: str | None = None) -> None:
        image = image or build_image()
        super().__init__(image)
        self._config = container_config(image, limits or Limits(), runtime)
        self._config["Labels"] = create_labels(image, self._config["Labels"])

    def start(self) -> Self:
        if self.env or self.ports or self.volumes or self.tmpfs or self._command or self._network or self._kwargs:
            raise ValueError("a RunnerContainer's settings are fixed; use a DockerContainer to choose your own")
        client = self.get_docker_client().client
        with explained("start the container"):
            info = client.info()
            verify_daemon(info)
            self._config = adapt_to_daemon(self._config, info)
            created = client.api.create_container_from_config(self._config, self._name)
            self._container = client.containers.get(created["Id"])
            verify_container(self._config, self._container.attrs, created.get("Warnings") or [])
            self._container.start()
        return self
