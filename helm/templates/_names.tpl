{{- define "gateway.name" -}}
{{- contains "gateway" .Release.Name | ternary .Release.Name (printf "%s-gateway" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "gateway.secretName" -}}
{{- .Values.auth.existingSecret | default (printf "%s-keys" (include "gateway.name" .)) -}}
{{- end }}

{{/* Empty where the ServiceMonitor needs no key. A Secret of its own, since auth.existingSecret has no such entry. */}}
{{- define "gateway.monitorSecret" -}}
{{- if and .Values.serviceMonitor.enabled .Values.auth.keys }}{{ include "gateway.name" . }}-monitor{{ end -}}
{{- end }}

{{/* `create` is absent from the values that --reuse-values takes from an older chart. */}}
{{- define "gateway.serviceAccount" -}}
{{- $account := .Values.serviceAccount -}}
{{- $account.name | default (dig "create" true $account | ternary (include "gateway.name" .) "default") | quote -}}
{{- end }}

{{- define "gateway.scheme" -}}
{{- if or .Values.tls.existingSecret .Values.server.tls }}https{{ else }}http{{ end -}}
{{- end }}

{{- define "gateway.host" -}}
{{ include "gateway.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "gateway.url" -}}
{{ include "gateway.scheme" . }}://{{ include "gateway.host" . }}:{{ .Values.service.port }}
{{- end }}

{{/* Empty unless there can be several pods of the gateway. */}}
{{- define "gateway.hasSeveralPods" -}}
{{- if or (gt (int .Values.replicas) 1) .Values.autoscaling.enabled }}true{{ end -}}
{{- end }}

{{/* Takes a key. */}}
{{- define "gateway.keyVariable" -}}
GATEWAY_KEY_{{ .name | upper | replace "-" "_" }}
{{- end }}

{{/* These two take (list $ COMPONENT). */}}
{{- define "gateway.selector" -}}
app.kubernetes.io/name: {{ (first .).Chart.Name }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "gateway.labels" -}}
{{- $root := first . -}}
{{ include "gateway.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "gateway.image" -}}
{{- $variant := include "gateway.engines" . | fromJsonArray | empty | ternary "slim" "cpu" -}}
{{- if .Values.gpus }}{{ $variant = "gpu" }}{{ end -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default (printf "%s-%s" .Chart.AppVersion $variant) }}
{{- with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}
