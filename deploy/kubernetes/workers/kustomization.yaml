# kubectl apply --kustomize deploy/kubernetes/workers, after deploy/kubernetes itself.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - rbac.yaml
  - deployment.yaml
images:
  - name: flowcage-worker
    newName: registry.example.com/flowcage-worker
    newTag: 0.1.0
# Its name changes with its content, so a change of settings is rolled out like a new image.
configMapGenerator:
  - name: flowcage-worker
    namespace: flowcage-workers
    files: [flowcage.toml]
