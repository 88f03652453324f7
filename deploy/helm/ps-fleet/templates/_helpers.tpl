{{/* Takes (list $ COMPONENT). */}}
{{- define "ps.selector" -}}
app.kubernetes.io/name: ps-{{ index . 1 }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- end }}

{{- define "ps.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Every shard's HOST:PORT, with commas between. */}}
{{- define "ps.addresses" -}}
{{- $name := .Release.Name -}}
{{- range $index := until (int .Values.shards.count) -}}
{{ if $index }},{{ end }}{{ $name }}-shard-{{ $index }}.{{ $name }}-shards.{{ $.Release.Namespace }}.svc:50051
{{- end -}}
{{- end }}

{{/* Every shard's capacity, with commas between. */}}
{{- define "ps.capacities" -}}
{{- $count := int .Values.shards.count -}}
{{- with .Values.shards.capacities -}}
{{- if ne (len .) $count }}{{ fail "shards.capacities needs one number for each of shards.count" }}{{ end -}}
{{ join "," . }}
{{- else -}}
{{ repeat $count "1," | trimSuffix "," }}
{{- end -}}
{{- end }}

{{/* A pod's metadata, and the start of its spec. Takes (list $ COMPONENT VALUES). */}}
{{- define "ps.pod" -}}
{{- $root := first . -}}
{{- $values := last . -}}
metadata:
  labels:
    {{- include "ps.selector" . | nindent 4 }}
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "9464"
    {{- range $name, $value := $values.podAnnotations }}
    {{ $name }}: {{ quote $value }}
    {{- end }}
spec:
  # Or a Service named ps-server would set PS_SERVER_PORT, which the server reads as --port.
  enableServiceLinks: false
  automountServiceAccountToken: false
  {{- with $values.serviceAccountName }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  {{- with $root.Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  nodeSelector: {{ toJson $values.nodeSelector }}
  tolerations: {{ toJson $values.tolerations }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: { type: RuntimeDefault }
{{- end }}

{{/* What all containers share. Takes (list $ VALUES). */}}
{{- define "ps.container" -}}
image: {{ include "ps.image" (first .) | quote }}
resources: {{ toJson (last .).resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end }}

{{/* A volume with some files of a secret. Takes (list VOLUME SECRET FILES).
     It is never mounted by subPath, which would keep renewed files from the pod. */}}
{{- define "ps.secretVolume" -}}
- name: {{ first . }}
  secret:
    secretName: {{ index . 1 | quote }}
    defaultMode: 288 # 0440
    items:
      {{- range last . }}
      - { key: {{ . }}, path: {{ . }} }
      {{- end }}
{{- end }}

{{/* A Deployment of one `ps-inspect ... --watch`.
     Takes a dict of root, name, values, role and args, and for a mirror also target and targetFiles. */}}
{{- define "ps.watcher" -}}
{{- $root := .root -}}
{{- $files := list "ca.crt" (printf "%s.token" .role) -}}
{{- if $root.Values.mutualTls }}{{ $files = concat $files (list "client.crt" "client.key") }}{{ end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $root.Release.Name }}-{{ .name }}
spec:
  # Two at once would only compete.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels:
      {{- include "ps.selector" (list $root .name) | nindent 6 }}
  template:
    {{- include "ps.pod" (list $root .name .values) | nindent 4 }}
      containers:
        - name: {{ .name }}
          {{- include "ps.container" (list $root .values) | nindent 10 }}
          command: [ps-inspect]
          args:
            {{- $shared := list "--watch" "--all-models" "--metrics-host=0.0.0.0" "--metrics-port=9464" "--json" }}
            {{- concat .args $shared .values.extraArgs | toYaml | nindent 12 }}
          env:
            - { name: PS_ADDRESS, value: {{ include "ps.addresses" $root | quote }} }
            - { name: PS_TLS_CA, value: /etc/ps-client/ca.crt }
            - { name: PS_TOKEN_FILE, value: /etc/ps-client/{{ .role }}.token }
            {{- if $root.Values.mutualTls }}
            - { name: PS_TLS_CERT, value: /etc/ps-client/client.crt }
            - { name: PS_TLS_KEY, value: /etc/ps-client/client.key }
            {{- end }}
          {{- with .values.envSecret }}
          envFrom:
            - secretRef: { name: {{ quote . }} }
          {{- end }}
          ports:
            - { name: http-metrics, containerPort: 9464 }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            - { name: credentials, mountPath: /etc/ps-client, readOnly: true }
            {{- if .target }}
            - { name: target, mountPath: /etc/ps-target, readOnly: true }
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: { sizeLimit: 64Mi }
        {{- include "ps.secretVolume" (list "credentials" $root.Values.secret $files) | nindent 8 }}
        {{- if .target }}
        {{- include "ps.secretVolume" (list "target" .target .targetFiles) | nindent 8 }}
        {{- end }}
{{- end }}
