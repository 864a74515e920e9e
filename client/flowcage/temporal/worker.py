"""A Temporal worker that serves runs with an engine."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.plugin import SimplePlugin
from temporalio.service import RPCError
from temporalio.worker import Worker, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from flowcage.engine.engine import Engine
from flowcage.seam.errors import invalid, misconfigured
from flowcage.temporal.activities import Activities
from flowcage.temporal.shares import ShareWaker
from flowcage.temporal.signals import SignalSender
from flowcage.temporal.starting import TASK_QUEUE
from flowcage.temporal.workflow import RunWorkflow


def as_worker(
    client: Client,
    engine: Engine,
    *,
    task_queue: str = TASK_QUEUE,
    drain_seconds: float = 25,
    lease_seconds: float = 30,
    keep_days: float | None = None,
    **options: Any,
) -> Worker:
    """Build a Temporal worker to use in place of `engine.work()`. `options` go to Temporal's `Worker`."""
    if not (isinstance(task_queue, str) and task_queue):
        raise invalid(f"a task queue's name is a non-empty string, not {task_queue!r}")
    runs = engine.runs()
    signals = SignalSender(client, runs)
    shares = ShareWaker(client, runs, task_queue, engine._tenants.find)
    activities = Activities(runs, signals, shares)

    @asynccontextmanager
    async def working() -> AsyncIterator[None]:
        activities.worker = engine.work(drain_seconds=drain_seconds, lease_seconds=lease_seconds, keep_days=keep_days)
        activities.worker.takes_from_queue = False
        async with activities.worker:
            watching = [asyncio.create_task(each.watch()) for each in (signals, shares)]
            try:
                yield
            finally:
                for task in watching:
                    task.cancel()
                await asyncio.wait(watching)

    plugin = SimplePlugin(
        "flowcage",
        workflows=[RunWorkflow],
        activities=[activities.advance, activities.cancel],
        workflow_runner=_importing_flowcage_once,
        run_context=working,
    )
    # Runs that have no sandbox yet should wait in Temporal's queue, which orders them and offers them to any worker.
    options.setdefault("disable_eager_activity_execution", True)
    if "tuner" not in options:
        options.setdefault("max_concurrent_activities", engine.most_runs)
    return Worker(client, task_queue=task_queue, plugins=[plugin, *options.pop("plugins", ())], **options)


async def connect() -> Client:
    """Connect to the server that Temporal's own environment variables or `temporal.toml` name."""
    try:
        settings = ClientConfig.load_client_connect_config()
        if not settings.get("target_host"):
            raise misconfigured("set TEMPORAL_ADDRESS to Temporal's host and port, as in 127.0.0.1:7233")
        client = await Client.connect(**settings)
        # A worker would find a missing namespace only after it has said that it serves.
        await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=client.namespace))
    except (RuntimeError, ValueError, RPCError) as error:
        raise misconfigured(f"cannot use Temporal; check TEMPORAL_ADDRESS and TEMPORAL_NAMESPACE: {error}") from error
    return client


def _importing_flowcage_once(runner: WorkflowRunner | None) -> WorkflowRunner:
    """Exempt flowcage from Temporal's sandbox, which would import the engine and gRPC again for every workflow."""
    runner = runner or SandboxedWorkflowRunner()
    if isinstance(runner, SandboxedWorkflowRunner):
        return dataclasses.replace(runner, restrictions=runner.restrictions.with_passthrough_modules("flowcage"))
    return runner
