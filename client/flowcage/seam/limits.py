"""What one run, and one engine, may use."""

import os

from pydantic import ConfigDict, Field

from flowcage.seam.model import Frozen

MIB = 1024 * 1024
SHORT_REPLY_BYTES = 32 * 1024
"""A text up to this length arrives without waiting for memory."""


class Limits(Frozen):
    """An engine's limits. All but `max_concurrent_runs` apply to each run; docs/security.md explains them."""

    model_config = ConfigDict(strict=True)

    max_concurrent_agents: int = Field(default=16, ge=0)
    max_total_agents: int = Field(default=1000, ge=1, lt=2**31)
    max_items_per_call: int = Field(default=4096, ge=1, lt=2**31)
    max_identical_failures: int = Field(default=16, ge=1)
    sync_timeout_ms: int = Field(default=5000, ge=1, lt=2**31)
    dispose_grace_ms: int = Field(default=5000, ge=0)

    # Deno needs about half of the minimum for itself.
    memory_mb: int = Field(default=256, ge=48, lt=2**31)
    cpu_seconds: int = Field(default=60, ge=1, lt=2**31)
    run_timeout_ms: int | None = Field(default=None, ge=1)
    agent_timeout_ms: int | None = Field(default=None, ge=1)
    agent_stall_ms: int | None = Field(default=None, ge=1)
    stall_timeout_ms: int | None = Field(default=None, ge=1)
    suspend_after_ms: int = Field(default=1000, ge=1)

    max_script_bytes: int = Field(default=2 * MIB, ge=1)
    max_value_bytes: int = Field(default=16 * MIB, ge=1, le=256 * MIB)
    max_json_values: int = Field(default=500_000, ge=1, lt=2**31)
    # Python's JSON parser recurses, and must stay well inside the interpreter's own limit.
    max_json_depth: int = Field(default=200, ge=1, le=500)
    max_schema_nodes: int = Field(default=2000, ge=1)
    max_log_bytes: int = Field(default=8 * MIB, ge=1, lt=2**31)
    max_queued_bytes: int = Field(default=64 * MIB, ge=1)

    max_concurrent_runs: int = Field(default=64, ge=1)


def slot_count(limits: Limits) -> int:
    return limits.max_concurrent_agents or min(16, max(1, (os.cpu_count() or 1) - 2))


def stall_seconds(limits: Limits) -> float:
    """How long a sandbox may leave the host unanswered. A busy script cannot answer, hence the default."""
    if limits.stall_timeout_ms is None:
        return 2 * limits.cpu_seconds + 30
    return limits.stall_timeout_ms / 1000
