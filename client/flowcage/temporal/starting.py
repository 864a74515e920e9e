"""Handing a stored run to Temporal, from a client or from a workflow."""

import dataclasses
import hashlib
import math
from typing import Any

from temporalio import workflow
from temporalio.client import Client, WorkflowHandle
from temporalio.common import Priority, WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError

from flowcage.seam.errors import WorkflowError, invalid
from flowcage.seam.stored import StoredRun
from flowcage.temporal.workflow import RunOrder, RunWorkflow, workflow_id

TASK_QUEUE = "flowcage"
_FAIRNESS_KEY_BYTES = 64


async def start_run(
    client: Client,
    run: StoredRun,
    *,
    task_queue: str = TASK_QUEUE,
    priority: Priority = Priority.default,
    heartbeat_seconds: float = 30,
    **options: Any,
) -> WorkflowHandle[RunWorkflow, int | None]:
    """Start the workflow of a submitted run, or find the one that it has. `options` go to `client.start_workflow`."""
    if not isinstance(run, StoredRun):
        raise invalid(f"start_run needs the record that runs.submit or runs.get gives, not {type(run).__name__}")
    return await client.start_workflow(
        RunWorkflow.run,
        _order(run.id, heartbeat_seconds),
        id=workflow_id(run.id),
        task_queue=task_queue,
        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
        priority=_by_scope(priority, run.scope),
        **options,
    )


async def execute_run(
    run_id: str,
    *,
    scope: str | None = None,
    task_queue: str = TASK_QUEUE,
    priority: Priority = Priority.default,
    heartbeat_seconds: float = 30,
    **options: Any,
) -> int | None:
    """Run a submitted run to its end as a child of the calling workflow, and give its number of losses, if any.

    `options` go to `execute_child_workflow`.
    """
    # Temporal's default would terminate the child, and leave the run in the store with nobody to serve it.
    options.setdefault("parent_close_policy", workflow.ParentClosePolicy.REQUEST_CANCEL)
    try:
        order = _order(run_id, heartbeat_seconds)
    except WorkflowError as error:
        # Temporal would try the caller's workflow again for ever after any other kind of exception.
        raise ApplicationError(error.message, type=error.code, non_retryable=True) from None
    return await workflow.execute_child_workflow(
        RunWorkflow.run,
        order,
        id=workflow_id(run_id),
        task_queue=task_queue,
        priority=_by_scope(priority, scope),
        **options,
    )


def _order(run_id: str, heartbeat_seconds: float) -> RunOrder:
    if not isinstance(run_id, str):
        raise invalid(f"a run's id is a string, not {type(run_id).__name__}")
    if not (isinstance(heartbeat_seconds, int | float) and 1 <= heartbeat_seconds < math.inf):
        raise invalid(f"heartbeat_seconds must be a number, 1 or more, not {heartbeat_seconds!r}")
    return RunOrder(run_id, heartbeat_seconds)


def _by_scope(priority: Priority, scope: str | None) -> Priority:
    """Use the scope as the fairness key, unless the caller has chosen one."""
    if scope is None or priority.fairness_key:
        return priority
    name = str(scope).encode(errors="backslashreplace")
    key = name.decode() if len(name) <= _FAIRNESS_KEY_BYTES else hashlib.sha256(name).hexdigest()
    return dataclasses.replace(priority, fairness_key=key)
