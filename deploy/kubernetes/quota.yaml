# Room for one engine with the default limits: 64 runs of 256 MiB, its pool, and deleted pods not yet uncounted.
# The rest of the memory holds about 20 pods of workspaces: one for each checkout, and one for each open worktree.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: flowcage-runners
  namespace: flowcage
spec:
  # Pods that have a deadline: every runner, and no pod of a Deployment.
  scopes: [Terminating]
  hard:
    pods: "100"
    limits.memory: 64Gi
---
# One claim for each run that has a workspace, also while it waits. With the default `disk_mb`, each is 24.5 GiB.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: flowcage-disks
  namespace: flowcage
spec:
  hard:
    persistentvolumeclaims: "100"
    requests.storage: 1Ti
