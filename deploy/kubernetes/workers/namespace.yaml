# Apart from the runners' namespace, because whoever may create pods in a namespace can read its secrets.
apiVersion: v1
kind: Namespace
metadata:
  name: flowcage-workers
  labels:
    pod-security.kubernetes.io/enforce: restricted
