apiVersion: v1
kind: Namespace
metadata:
  name: flowcage
  labels:
    pod-security.kubernetes.io/enforce: restricted
