{{- with .Values.mirror }}
{{- if .to }}
{{- $files := list "ca.crt" "admin.token" }}
{{- $args := list "mirror" (printf "--to=%s" .to) "--to-tls-ca=/etc/ps-target/ca.crt" "--to-token-file=/etc/ps-target/admin.token" }}
{{- if .mutualTls }}
{{- $files = concat $files (list "client.crt" "client.key") }}
{{- $args = concat $args (list "--to-tls-cert=/etc/ps-target/client.crt" "--to-tls-key=/etc/ps-target/client.key") }}
{{- end }}
{{- $target := .secret | default $.Values.secret }}
{{- include "ps.watcher" (dict "root" $ "name" "mirror" "values" . "role" "read" "args" $args "target" $target "targetFiles" $files) }}
{{- end }}
{{- end }}
