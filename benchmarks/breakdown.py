"""Where the time of a lone call and of a cold start goes: each row adds one layer to the row before."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial

import docker
import workloads as work
from deno import find_deno_bin

from flowcage import DockerSandbox, Engine, ProcessSandbox
from flowcage.sandbox.base import Sandbox, SandboxInstance
from flowcage.sandbox.docker import build_image
from flowcage.sandbox.docker.daemon import connect
from flowcage.sandbox.docker.hardening import container_config
from flowcage.sandbox.docker.instance import DockerInstance
from flowcage.sandbox.process import ProcessInstance

TRIPS = 1000
ECHO = "const b = new Uint8Array(1); do Deno.stdout.writeSync(b); while (await Deno.stdin.read(b))"
ECHO_ARGUMENTS = ["eval", "--ext=js", ECHO]


async def echo_process() -> SandboxInstance:
    instance = ProcessInstance(["/bin/sh", "-c", '"$@"; exit', "sh", find_deno_bin(), *ECHO_ARGUMENTS], work.LIMITS)
    await instance.connect()
    return instance


async def echo_container(api: docker.APIClient, image: str) -> SandboxInstance:
    instance = DockerInstance(api, work.LIMITS)
    config = container_config(image, work.LIMITS, None)
    await instance.start(config | {"Entrypoint": ["/usr/bin/deno", *ECHO_ARGUMENTS]})
    return instance


async def milliseconds(step: Callable[[], Awaitable[object]], times: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(times):
        await step()
    return (time.perf_counter() - started) * 1000 / times


async def sample(sandbox: Sandbox, start_echo: Callable[[], Awaitable[SandboxInstance]]) -> dict[str, float]:
    started = time.perf_counter()
    instance = await start_echo()
    seen = {"Start: create, attach and start": (time.perf_counter() - started) * 1000}
    await instance.read()
    seen["Start: and a one-line Deno program's first byte"] = (time.perf_counter() - started) * 1000

    async def echo_a_byte() -> None:
        await instance.write(b"x")
        await instance.read()

    echo = await milliseconds(echo_a_byte, TRIPS)
    await instance.destroy()
    async with Engine({"instant": work.instant}, sandbox=sandbox) as engine:
        await work.time_run(engine, work.RETURN_ONE, 1, warm=0)
        seen["Start: the runner instead, to the result"] = await work.time_run(engine, work.RETURN_ONE, 1, warm=0)
        seen["Round trip: one byte through Deno"] = echo
        assert engine._pool is not None
        session = await engine._pool.take(engine.limits)
        seen["Round trip: a ping over gRPC"] = await milliseconds(session.ping, TRIPS)
        session.close()
        run = await engine.start(work.IN_A_ROW, meta=work.META)
        seen["Round trip: an `agent()` call"] = await milliseconds(run.result) / TRIPS
    return seen


async def main() -> None:
    in_docker = partial(echo_container, connect(30), build_image())
    columns = [
        [await sample(sandbox, start_echo) for _ in range(7)]
        for sandbox, start_echo in ((DockerSandbox(warm=0), in_docker), (ProcessSandbox(warm=0), echo_process))
    ]
    print("| Milliseconds, median of 7 | Docker | Process |\n|---|---|---|")
    for row in columns[0][0]:
        docker, process = (statistics.median(seen[row] for seen in column) for column in columns)
        print(f"| {row} | {docker:.3g} | {process:.3g} |")


if __name__ == "__main__":
    asyncio.run(main())
