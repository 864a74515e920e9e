"""Real sandboxes in which Deno runs a test's code in place of the runner. hostile_runner.js gives it its tools."""

import base64
from itertools import repeat
from pathlib import Path

from flowcage import DockerSandbox, ProcessSandbox
from flowcage.wire.generated import runner_pb2 as pb
from flowcage.wire.stream import METHOD

_TOOLS = Path(__file__).with_suffix(".js").read_text()


class Hostile:
    """Its first box is hostile, and stays alive after `code`. The others are honest, unless `every_box`."""

    pool_size = 0

    def __init__(self, code, *, every_box=False):
        super().__init__(warm=self.pool_size)
        program = f"const VERSION = {pb.VERSION}, METHOD = '{METHOD}';\n{_TOOLS}\n{code};\nawait forever()"
        url = f"data:text/javascript;base64,{base64.b64encode(program.encode()).decode()}"
        self._programs = repeat(url) if every_box else iter([url])

    def _swap_program(self, command):
        return [*command[:-1], next(self._programs, command[-1])]


class HostileDocker(Hostile, DockerSandbox):
    def _config(self, image, limits):
        config = super()._config(image, limits)
        return config | {"Entrypoint": self._swap_program(config["Entrypoint"])}


class HostileProcess(Hostile, ProcessSandbox):
    def _command(self, *arguments):
        return self._swap_program(super()._command(*arguments))
