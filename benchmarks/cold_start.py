"""A cold `return 1` in the process sandbox, in this checkout and in another one, such as the last release.

python benchmarks/cold_start.py OTHER_CHECKOUT [--rounds N]
"""

import argparse
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

HOST = """
import asyncio, sys, time
from flowcage import Engine, ProcessSandbox

async def main():
    async with Engine({"unused": print}, sandbox=ProcessSandbox(warm=0)) as engine:
        while await asyncio.to_thread(sys.stdin.readline):
            started = time.perf_counter()
            async with await engine.start("return 1", filename="cold") as run:
                assert (await run.result()).value == 1
                elapsed = time.perf_counter() - started
            print(elapsed * 1000, flush=True)

asyncio.run(main())
"""


def start_host(checkout: Path) -> "subprocess.Popen[str]":
    environment = os.environ | {"PYTHONPATH": str(checkout / "client")}
    command = [sys.executable, "-c", HOST]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def sample(host: "subprocess.Popen[str]") -> float:
    assert host.stdout is not None
    print(file=host.stdin, flush=True)
    return float(host.stdout.readline())


def main(other: Path, rounds: int) -> None:
    with ExitStack() as stack:
        hosts = [stack.enter_context(start_host(checkout)) for checkout in (Path(__file__).parents[1], other)]
        first, *pairs = ([sample(host) for host in hosts] for _ in range(rounds + 1))
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    low, middle, high = statistics.quantiles([mine / others for mine, others in pairs], n=4)
    print(f"{ours:.0f} ms against {theirs:.0f} ms: {middle:.2f} ({low:.2f} to {high:.2f})")
    print(f"each program's first start: {first[0]:.0f} ms against {first[1]:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compare the process sandbox's cold start with another checkout's.")
    parser.add_argument("other", type=Path)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if not (options.other / "client" / "flowcage").is_dir():
        parser.error(f"{options.other} is not a checkout of flowcage")
    main(options.other, options.rounds)
