"""A worker whose model is a line-by-line server: `python soak_worker.py URL PORT`. SIGTERM drains it."""

import asyncio
import json
import os
import signal
import sys

from flowcage import AgentReply, Engine, Limits, ProcessSandbox, Scope

LEASE_SECONDS, SHARE = 6, 3


async def model(request):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(sys.argv[2]))
    try:
        writer.write(json.dumps([os.getpid(), request.prompt]).encode() + b"\n")
        return AgentReply(text=(await reader.readline()).decode())
    finally:
        writer.close()


async def scopes(name):
    return Scope({"m": model}, max_concurrent_runs=SHARE)


async def main():
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    limits = Limits(max_concurrent_runs=3, suspend_after_ms=100)
    async with (
        Engine({}, sandbox=ProcessSandbox(warm=0), store=sys.argv[1], limits=limits, scopes=scopes) as engine,
        engine.work(lease_seconds=LEASE_SECONDS),
    ):
        print("serving", flush=True)
        await stop.wait()


if __name__ == "__main__":
    asyncio.run(main())
