{{/* The gateway's configuration file. Secrets appear in it only as variables. */}}
{{- define "gateway.config" -}}
{{- $models := deepCopy .Values.models -}}
{{- range $models -}}
  {{- if and $.Values.tgi.enabled (eq .name $.Values.tgi.model) -}}
    {{- $_ := set . "backends" (append (.backends | default list) (include "gateway.tgiBackend" $ | fromYaml)) -}}
  {{- end -}}
{{- end -}}
{{- $keys := deepCopy .Values.auth.keys -}}
{{- range $keys -}}
  {{- if or .key_sha256 .key_file -}}
  {{- else if $.Values.auth.reloadKeys -}}
    {{- $_ := set . "key_file" (printf "/etc/gateway-keys/%s" .name) -}}
  {{- else -}}
    {{- $_ := set . "key" (printf "${%s}" (include "gateway.keyVariable" .)) -}}
  {{- end -}}
{{- end -}}
{{- if include "gateway.monitorSecret" . -}}
  {{- $keys = append $keys (dict "name" "service_monitor" "metrics" true "key_file" "/etc/gateway-monitor/key") -}}
{{- end -}}
{{- $server := merge (dict "host" "0.0.0.0" "port" 8000 "allow_anonymous" .Values.auth.allowAnonymous) .Values.server -}}
{{- if .Values.tls.existingSecret -}}
  {{- $_ := set $server "tls" (dict "cert_file" "/etc/gateway-tls/tls.crt" "key_file" "/etc/gateway-tls/tls.key") -}}
{{- end -}}
{{- $config := dict "server" $server "keys" $keys "models" $models -}}
{{- with .Values.aliases }}{{ $_ := set $config "aliases" . }}{{ end -}}
{{- with .Values.responses }}{{ $_ := set $config "responses" . }}{{ end -}}
{{- with .Values.turns }}{{ $_ := set $config "turns" . }}{{ end -}}
{{- if or .Values.capture ($keys | toJson | contains `"capture":true`) -}}
  {{- $_ := set $config "capture" (merge (deepCopy (.Values.capture | default dict)) (dict "path" "/tmp/captures")) -}}
{{- end -}}
{{- with .Values.redisUrl }}{{ $_ := set $config "redis_url" . }}{{ end -}}
{{- toYaml $config -}}
{{- end }}

{{/* A JSON list of the keys that the Secret holds. */}}
{{- define "gateway.secretKeys" -}}
{{- $keys := list -}}
{{- range .Values.auth.keys }}{{ if not (or .key_sha256 .key_file) }}{{ $keys = append $keys . }}{{ end }}{{ end -}}
{{- toJson $keys -}}
{{- end }}

{{/* The key of `helm test` and of the notes, as JSON: the first in the Secret that may use a model. */}}
{{- define "gateway.clientKey" -}}
{{- $keys := list -}}
{{- range include "gateway.secretKeys" . | fromJsonArray }}{{ if not .metrics }}{{ $keys = append $keys . }}{{ end }}{{ end -}}
{{- first $keys | default dict | toJson -}}
{{- end }}

{{/* The name of the first key in the Secret that may read /admin/status, if there is one. */}}
{{- define "gateway.adminKey" -}}
{{- $names := list -}}
{{- range include "gateway.secretKeys" . | fromJsonArray }}{{ if .admin }}{{ $names = append $names .name }}{{ end }}{{ end -}}
{{- first $names | default "" -}}
{{- end }}

{{- define "gateway.tgiBackend" -}}
type: tgi
name: tgi-pool
url: http://{{ include "gateway.name" . }}-tgi.{{ .Release.Namespace }}.svc:8080
discover: true
api_key: ${TGI_API_KEY}
tier: {{ .Values.tgi.tier }}
{{- with .Values.tgi.quantize }}
quantization: {{ . | quote }}
{{- end }}
{{- end }}

{{/* A JSON list of the backends that run inside the gateway's pods, each with the settings it is loaded with. */}}
{{- define "gateway.engines" -}}
{{- $engines := list -}}
{{- range $model := .Values.models -}}
  {{- range $model.backends -}}
    {{- if has .type (list "vllm" "transformers" "ctranslate2") -}}
      {{- $settings := omit $model "backends" "accept" "pins" "max_output_tokens" "typed_markers" "long_inputs" "images" "prefixes" "matryoshka_dimensions" "require_agreement" "routing" "defaults" -}}
      {{- $engines = append $engines (dict "backend" (omit . "drain") "model" $settings) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- toJson $engines -}}
{{- end }}

{{/*
Pods with no engine restart on any change, so that a bad file stops the rollout.
Pods with one take minutes to restart, so they do it only for what the gateway cannot reload.
*/}}
{{- define "gateway.restartChecksum" -}}
{{- $engines := include "gateway.engines" . | fromJsonArray -}}
{{- $watched := $engines | default (include "gateway.config" .) -}}
{{- list $watched .Values.server .Values.responses (.Values.turns | default dict) (omit (.Values.capture | default dict) "share") .Values.auth.allowAnonymous .Values.redisUrl .Values.files | toJson | sha256sum -}}
{{- end }}
