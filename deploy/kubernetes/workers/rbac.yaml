apiVersion: v1
kind: ServiceAccount
metadata:
  name: flowcage-worker
  namespace: flowcage-workers
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: flowcage-worker
  namespace: flowcage
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: flowcage-host
subjects:
  - kind: ServiceAccount
    name: flowcage-worker
    namespace: flowcage-workers
