"""One pod for each run. Importing this does not import the `kubernetes` extra; making a sandbox does."""

from flowcage.sandbox.kubernetes.doctor import checks
from flowcage.sandbox.kubernetes.sandbox import KubernetesSandbox

__all__ = ["KubernetesSandbox", "checks"]
