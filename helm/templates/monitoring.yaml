{{- $name := include "gateway.name" . }}
{{- $labels := include "gateway.labels" (list . "gateway") | fromYaml }}
{{- $monitored := dict }}
{{- if .Values.serviceMonitor.enabled }}{{ $_ := set $monitored "gateway" $name }}{{ end }}
{{- if and .Values.tgi.enabled .Values.tgi.serviceMonitor }}{{ $_ := set $monitored "tgi" (printf "%s-tgi" $name) }}{{ end }}
{{- range $component, $service := $monitored }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $service }}
  {{- $ownLabels := include "gateway.labels" (list $ $component) | fromYaml }}
  labels: {{- merge dict $.Values.serviceMonitor.labels $ownLabels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gateway.selector" (list $ $component) | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ $.Values.serviceMonitor.interval | quote }}
      {{- if and (eq $component "gateway") (include "gateway.monitorSecret" $) }}
      authorization:
        credentials: {name: {{ include "gateway.monitorSecret" $ }}, key: key}
      {{- end }}
      {{- if and (eq $component "gateway") (eq (include "gateway.scheme" $) "https") }}
      scheme: https
      tlsConfig:
        serverName: {{ include "gateway.host" $ }}
        {{- with $.Values.tls.existingSecret }}
        ca: {secret: {name: {{ . | quote }}, key: ca.crt}}
        {{- end }}
      {{- end }}
{{- end }}
{{- with include "gateway.monitorSecret" . }}
---
{{ include "gateway.generatedSecret" (dict "root" $ "name" . "entries" (list "key")) }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
{{- $alerts := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- range $alerts.groups }}
  {{- $kept := list }}
  {{- range .rules }}
    {{- if not (has .alert $.Values.prometheusRule.skip) }}{{ $kept = append $kept . }}{{ end }}
  {{- end }}
  {{- $_ := set . "rules" $kept }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- merge dict .Values.prometheusRule.labels $labels | toYaml | nindent 4 }}
spec: {{- toYaml $alerts | nindent 2 }}
{{- end }}
{{- if .Values.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-{{ base $path | trimSuffix ".json" }}
  labels: {{- merge dict $.Values.dashboards.labels $labels | toYaml | nindent 4 }}
  {{- with $.Values.dashboards.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  {{- /* The sidecar puts the files of all ConfigMaps in one folder. */}}
  verbatim-gateway-{{ base $path }}: |
    {{- $.Files.Get $path | trim | nindent 4 }}
{{- end }}
{{- end }}
