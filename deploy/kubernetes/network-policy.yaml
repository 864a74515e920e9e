# No traffic to or from a runner. Its messages travel by exec, which does not use the pod's network.
# The selector leaves out a host in this namespace, which needs the API server and its models.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: flowcage-runners
  namespace: flowcage
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: flowcage-runner
  policyTypes: [Ingress, Egress]
