{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ quote .Release.Name }}
    matchExpressions:
      - { key: app.kubernetes.io/name, operator: In, values: [ps-shard, ps-backup, ps-mirror] }
  podMetricsEndpoints:
    - port: http-metrics
      relabelings:
        # The alerts and the dashboard look for the job ps-server, which is that container's name.
        - { sourceLabels: [__meta_kubernetes_pod_container_name], targetLabel: job }
        - { sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance }
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  {{- .Files.Get "alerts.yml" | nindent 2 }}
{{- end }}
