# The identity of the program that runs the engine. Runner pods have no token at all.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: flowcage-host
  namespace: flowcage
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: flowcage-host
  namespace: flowcage
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, list, watch, delete]
  # A WebSocket opens with GET; a cluster may demand create as well.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # A workspace keeps its files on a claim, whose labels say which host holds it.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create, list, patch, delete]
  # A workspace and `flowcage doctor` check that pods have no network.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
  # Only `flowcage doctor` uses this.
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: flowcage-host
  namespace: flowcage
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: flowcage-host
subjects:
  - kind: ServiceAccount
    name: flowcage-host
    namespace: flowcage
