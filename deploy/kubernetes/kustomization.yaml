# kubectl apply --kustomize deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: flowcage
resources:
  - namespace.yaml
  - rbac.yaml
  - network-policy.yaml
  - quota.yaml
