apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gateway.name" . }}
  labels: {{- include "gateway.labels" (list . "gateway") | nindent 4 }}
data:
  gateway.yaml: |
    {{- include "gateway.config" . | nindent 4 }}
  startup_probe.py: {{ .Files.Get "files/startup_probe.py" | toJson }}
  {{- range $name, $content := .Values.files }}
  {{ quote $name }}: {{ toJson $content }}
  {{- end }}
