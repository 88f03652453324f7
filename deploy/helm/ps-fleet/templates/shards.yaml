{{- $name := .Release.Name -}}
{{- $shards := .Values.shards -}}
{{- $selector := include "ps.selector" (list . "shard") -}}
{{- $capacities := include "ps.capacities" . -}}
{{- $fleet := list -}}
{{- range $index, $address := splitList "," (include "ps.addresses" .) -}}
{{- $fleet = append $fleet (printf "%s=%s" $address (index (splitList "," $capacities) $index)) -}}
{{- end -}}
{{- /* Shards refuse to start under another placement, so such an upgrade would take the fleet down. */ -}}
{{- $installed := lookup "apps/v1" "StatefulSet" .Release.Namespace (printf "%s-shard" $name) -}}
{{- if ne (dig "metadata" "annotations" "ps-fleet/capacities" $capacities $installed) $capacities -}}
{{- fail "shards.count and shards.capacities cannot change; install another release, and run `ps-inspect move`" -}}
{{- end -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-shards
spec:
  clusterIP: None
  # A shard's name must resolve while it recovers, or clients would cache that it does not.
  publishNotReadyAddresses: true
  selector:
    {{- $selector | nindent 4 }}
  ports:
    # A service mesh would read a port that is called grpc as plain HTTP/2, and break its TLS.
    - { name: tls, port: 50051, appProtocol: tls }
    - { name: http-metrics, port: 9464, appProtocol: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-shards
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}-shard
  annotations:
    ps-fleet/capacities: {{ quote $capacities }}
spec:
  serviceName: {{ $name }}-shards
  replicas: {{ $shards.count }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    {{- include "ps.pod" (list . "shard" $shards) | nindent 4 }}
      terminationGracePeriodSeconds: 120
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- $selector | nindent 14 }}
      containers:
        - name: ps-server
          {{- include "ps.container" (list . $shards) | nindent 10 }}
          args:
            - --host=0.0.0.0
            - --port=50051
            - --health-port=50052
            - --metrics-port=9464
            - --data-dir=/data
            - --cache-size={{ $shards.cacheSize }}
            - --log-size={{ $shards.logSize }}
            - --fleet={{ join "," $fleet }}
            - --shard=$(POD_INDEX)
            - --tls-cert=/etc/ps-server/tls.crt
            - --tls-key=/etc/ps-server/tls.key
            - --tls-peer-ca=/etc/ps-server/ca.crt
            {{- if .Values.mutualTls }}
            - --tls-client-ca=/etc/ps-server/ca.crt
            {{- end }}
            - --token-file=/etc/ps-server/tokens
            - --log-json
            {{- range $shards.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_INDEX
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" }
          ports:
            - { name: tls, containerPort: 50051 }
            - { name: grpc-health, containerPort: 50052 }
            - { name: http-metrics, containerPort: 9464 }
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
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
            - { name: credentials, mountPath: /etc/ps-server, readOnly: true }
      volumes:
        - name: tmp
          emptyDir: { sizeLimit: 64Mi }
        {{- include "ps.secretVolume" (list "credentials" .Values.secret (list "ca.crt" "tls.crt" "tls.key" "tokens")) | nindent 8 }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $shards.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ quote $shards.storage }} }
