"""Puts `run_id` on every record of the logger `flowcage`: the run's id, or `None`."""

import logging
from contextvars import ContextVar

current_run: ContextVar[str | None] = ContextVar("flowcage_run", default=None)


def _add_run_id(record: logging.LogRecord) -> bool:
    record.run_id = getattr(record, "run_id", None) or current_run.get()
    return True


logging.getLogger("flowcage").addFilter(_add_run_id)
