"""A user's workflow. Temporal's sandbox imports this file again, so it holds nothing else."""

from temporalio import workflow
from temporalio.exceptions import ChildWorkflowError

with workflow.unsafe.imports_passed_through():
    from flowcage.temporal import execute_run


@workflow.defn
class Parent:
    @workflow.run
    async def run(self, run_id: str | int, task_queue: str) -> str:
        try:
            await execute_run(run_id, task_queue=task_queue)
        except ChildWorkflowError as error:
            return error.cause.type
        return "completed"
