apiVersion: apps/v1
kind: Deployment
metadata:
  name: flowcage-worker
  namespace: flowcage-workers
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: flowcage-worker
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # A worker has no port to probe. It exits if it cannot use its settings or the store, which then halts a rollout.
  minReadySeconds: 20
  template:
    metadata:
      labels:
        app.kubernetes.io/name: flowcage-worker
    spec:
      serviceAccountName: flowcage-worker
      # The drain, and time to hand the runs back and delete their pods.
      terminationGracePeriodSeconds: 150
      # As the first process, a worker that is still starting would miss its SIGTERM.
      shareProcessNamespace: true
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: flowcage-worker
      containers:
        - name: worker
          image: flowcage-worker
          args: [worker, --config=/etc/flowcage/flowcage.toml, --drain-seconds=120]
          env:
            # Named apart, so that without it no worker starts on a store of its own.
            - name: FLOWCAGE_STORE
              valueFrom:
                secretKeyRef: {name: flowcage-worker, key: FLOWCAGE_STORE}
          envFrom:
            - secretRef: {name: flowcage-worker}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/flowcage, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: settings, configMap: {name: flowcage-worker}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: flowcage-worker
  namespace: flowcage-workers
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: flowcage-worker
