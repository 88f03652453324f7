# Three shards, each with a volume of its own. Needs Kubernetes 1.29 or newer, and the secret
# `ps-credentials`, whose certificate names *.ps-shards.NAMESPACE.svc. See docs/operations.md.
apiVersion: v1
kind: Service
metadata:
  name: ps-shards
spec:
  clusterIP: None
  # A shard's name must resolve while it recovers, or clients would cache that it does not.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: ps-shard
  ports:
    - { name: grpc, port: 50051 }
    - { name: metrics, port: 9464 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ps-shards
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: ps-shard
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ps-shard
spec:
  serviceName: ps-shards
  # As many as --fleet lists. A fleet is never scaled in place: make another, and copy the model.
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: ps-shard
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ps-shard
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # Or a Service named ps-server would set PS_SERVER_PORT, which the server reads as --port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: ps-shard
      containers:
        - name: ps-server
          image: raw-embedding-streaming:0.2.0
          args:
            - --host=0.0.0.0
            - --port=50051
            - --health-port=50052
            - --metrics-port=9464
            - --data-dir=/data
            - --cache-size=2GiB
            - --log-size=4GiB
            # Add =CAPACITY to each address for shards of unequal size.
            - --fleet=ps-shard-0.ps-shards.$(NAMESPACE).svc:50051,ps-shard-1.ps-shards.$(NAMESPACE).svc:50051,ps-shard-2.ps-shards.$(NAMESPACE).svc:50051
            - --shard=$(POD_INDEX)
            - --tls-cert=/etc/ps-server/tls.crt
            - --tls-key=/etc/ps-server/tls.key
            - --token-file=/etc/ps-server/tokens
            - --log-json
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
            - name: POD_INDEX
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: health, containerPort: 50052 }
            - { name: metrics, containerPort: 9464 }
          # The kubelet speaks no TLS, so it asks the health port. That answers once the log has
          # been replayed.
          startupProbe:
            grpc: { port: 50052 }
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            grpc: { port: 50052 }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            grpc: { port: 50052 }
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
            - { name: credentials, mountPath: /etc/ps-server, readOnly: true }
      volumes:
        - name: tmp
          emptyDir: { sizeLimit: 64Mi }
        - name: credentials
          secret:
            secretName: ps-credentials
            defaultMode: 288 # 0440
            items:
              - { key: tls.crt, path: tls.crt }
              - { key: tls.key, path: tls.key }
              - { key: tokens, path: tokens }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 200Gi }
