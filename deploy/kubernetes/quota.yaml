# Room for one engine with the default limits: 64 runs of 256 MiB, its pool, and deleted pods not yet uncounted.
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
    limits.memory: 25Gi
