# Backs up each new snapshot of one model of fleet.yaml. Needs `read.token` and `ca.crt` in the
# secret `ps-credentials`, and the bucket's keys in the secret `ps-bucket`. See docs/backup.md.
apiVersion: v1
kind: Service
metadata:
  name: ps-backup
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: ps-backup
  ports:
    - { name: metrics, port: 9464 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ps-backup
spec:
  # A second one, as in a rollout, does no harm and no good.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: ps-backup
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ps-backup
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: backup
          image: raw-embedding-streaming:0.2.0
          command: [ps-inspect]
          args:
            - backup
            - s3://YOUR-BUCKET/default
            - --model=default
            - --watch
            - --interval=300
            - --keep=3
            - --keep-hours=24
            - --metrics-host=0.0.0.0
            - --metrics-port=9464
            - --json
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
            - { name: PS_ADDRESS, value: "ps-shard-0.ps-shards.$(NAMESPACE).svc:50051" }
            - { name: PS_TLS_CA, value: /etc/ps-client/ca.crt }
            - { name: PS_TOKEN_FILE, value: /etc/ps-client/read.token }
          envFrom:
            # AWS_REGION, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or their like.
            - secretRef: { name: ps-bucket }
          ports:
            - { name: metrics, containerPort: 9464 }
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: credentials, mountPath: /etc/ps-client, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: tmp
          emptyDir: { sizeLimit: 64Mi }
        - name: credentials
          secret:
            secretName: ps-credentials
            defaultMode: 288 # 0440
            items:
              - { key: ca.crt, path: ca.crt }
              - { key: read.token, path: read.token }
