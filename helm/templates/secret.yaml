{{- $entries := .Values.tgi.enabled | ternary (list "tgi_api_key") list }}
{{- range include "gateway.secretKeys" . | fromJsonArray }}{{ $entries = append $entries .name }}{{ end }}
{{- if and $entries (not .Values.auth.existingSecret) }}
{{- include "gateway.generatedSecret" (dict "root" . "name" (include "gateway.secretName" .) "entries" $entries) }}
{{- end }}
