"""Temporal's development server, on loopback."""

import fcntl
import subprocess
from datetime import timedelta

import platformdirs
from temporalio.testing import WorkflowEnvironment

VERSION = "1.7.0"
LONG_HISTORY = 40
_SETTINGS = {
    "matching.enableFairness": "true",
    # Fairness holds within a partition.
    "matching.numTaskqueueReadPartitions": 1,
    "matching.numTaskqueueWritePartitions": 1,
    "limit.historyCount.suggestContinueAsNew": LONG_HISTORY,
}


def install():
    """Downloaded once into the user's cache."""
    cache = platformdirs.user_cache_path("flowcage", ensure_exists=True)
    tools = cache / f"temporal-{VERSION}"
    with (cache / "temporal.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (tools / "bin/temporal").exists():
            package = f"temporalio-cli={VERSION}"
            subprocess.run(["micromamba", "create", "-qy", "-p", tools, "-c", "conda-forge", package], check=True)
    return tools / "bin/temporal"


async def start(**options):
    return await WorkflowEnvironment.start_local(
        dev_server_existing_path=str(install()),
        dev_server_log_level="never",
        dev_server_startup_timeout=timedelta(seconds=100),
        dev_server_extra_args=[f"--dynamic-config-value={name}={value}" for name, value in _SETTINGS.items()],
        **options,
    )
