{{- with .Values.backup }}
{{- if .url }}
{{- $args := concat (list "backup" .url) (ternary (list "--recover") (list) .recover) }}
{{- $role := ternary "admin" "read" .recover }}
{{- include "ps.watcher" (dict "root" $ "name" "backup" "values" . "role" $role "args" $args) }}
{{- end }}
{{- end }}
