# A one-pod training job with its own server. Needs Kubernetes 1.29 or newer, and the secret
# `ps-credentials`, whose certificate names ps-sidecar.NAMESPACE.svc. See docs/deploying.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ps-sidecar
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 100Gi }
---
# For followers and ps-inspect. The trainer itself uses loopback.
apiVersion: v1
kind: Service
metadata:
  name: ps-sidecar
spec:
  selector:
    app.kubernetes.io/name: ps-trainer
  ports:
    # A service mesh would read a port that is called grpc as plain HTTP/2, and break its TLS.
    - { name: tls, port: 50051, appProtocol: tls }
    - { name: http-metrics, port: 9464, appProtocol: http }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: ps-trainer
spec:
  backoffLimit: 3
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ps-trainer
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      restartPolicy: Never
      # Or a Service named ps-server would set PS_SERVER_PORT, which the server reads as --port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 180
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: ps-server
          image: raw-embedding-streaming:0.3.0
          # This makes it a sidecar: it serves before the trainer starts and after the last flush.
          restartPolicy: Always
          args:
            # Not loopback, since probes, Prometheus and followers come to the pod's address.
            - --host=0.0.0.0
            - --port=50051
            - --health-port=50052
            - --metrics-port=9464
            - --data-dir=/data
            - --cache-size=1GiB
            - --tls-cert=/etc/ps-server/tls.crt
            - --tls-key=/etc/ps-server/tls.key
            - --token-file=/etc/ps-server/tokens
            - --log-json
          ports:
            - { name: tls, containerPort: 50051 }
            - { name: grpc-health, containerPort: 50052 }
            - { name: http-metrics, containerPort: 9464 }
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
            requests: { cpu: "1", memory: 2560Mi }
            limits: { memory: 2560Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
            - { name: server-credentials, mountPath: /etc/ps-server, readOnly: true }
      containers:
        - name: trainer
          # Your image, with torch, TorchRec, this package and train.py.
          image: your-trainer:1
          command: [torchrun, --standalone, --nproc-per-node=1, -m, trainer_hooks, train.py]
          env:
            - { name: PS_ADDRESS, value: "127.0.0.1:50051" }
            - { name: PS_TLS_CA, value: /etc/ps-client/ca.crt }
            - { name: PS_TLS_SERVER_NAME, value: localhost }
            - { name: PS_TOKEN_FILE, value: /etc/ps-client/token }
            - { name: PS_TRAINER_METRICS_HOST, value: 0.0.0.0 }
            - { name: PS_TRAINER_METRICS_PORT, value: "9465" }
            - { name: NUMBA_CACHE_DIR, value: /tmp/numba }
          ports:
            - { name: trainer-metrics, containerPort: 9465 }
          resources:
            requests: { cpu: "4", memory: 16Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: client-credentials, mountPath: /etc/ps-client, readOnly: true }
      volumes:
        - name: data
          persistentVolumeClaim: { claimName: ps-sidecar }
        - name: tmp
          emptyDir: { sizeLimit: 64Mi }
        - name: server-credentials
          secret:
            secretName: ps-credentials
            defaultMode: 288 # 0440
            items:
              - { key: tls.crt, path: tls.crt }
              - { key: tls.key, path: tls.key }
              - { key: tokens, path: tokens }
        - name: client-credentials
          secret:
            secretName: ps-credentials
            defaultMode: 288
            items:
              - { key: ca.crt, path: ca.crt }
              - { key: write.token, path: token }
