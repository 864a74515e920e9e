"""Temporal as the scheduler of stored runs. Its history gets their ids and statuses, and nothing that they say."""

from flowcage.seam.errors import needs_extra

with needs_extra("temporal", "Temporal"):
    from flowcage.temporal.starting import execute_run, start_run
    from flowcage.temporal.worker import as_worker

__all__ = ["as_worker", "execute_run", "start_run"]
