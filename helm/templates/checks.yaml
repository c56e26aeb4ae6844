{{- /* Rules between values, which values.schema.json cannot state with a useful message. Renders nothing. */ -}}
{{- $auth := .Values.auth -}}
{{- if not (or $auth.keys $auth.allowAnonymous) -}}
  {{- fail "auth.keys is empty, so anyone could use the gateway. Add a key, or set auth.allowAnonymous=true" -}}
{{- end -}}
{{- if and $auth.keys $auth.allowAnonymous -}}
  {{- fail "auth.allowAnonymous needs `auth.keys: []`" -}}
{{- end -}}

{{- $variable := `^\$\{\w+\}$` -}}
{{- $cure := "would be stored in a ConfigMap. Write ${NAME}, and fill NAME from a Secret in extraEnv" -}}
{{- if regexMatch "@|password=" (regexReplaceAll `//[^/:]*:\$\{\w+\}@` .Values.redisUrl "//") -}}
  {{- fail (printf "redisUrl holds credentials, which %s" $cure) -}}
{{- end -}}
{{- $names := list -}}
{{- range $model := .Values.models -}}
  {{- $names = append $names .name -}}
  {{- if not (or .backends .upstream (and $.Values.tgi.enabled (eq .name $.Values.tgi.model))) -}}
    {{- fail (printf "the model %s has no backends, and no TGI pool serves it" .name) -}}
  {{- end -}}
  {{- range append (.backends | default list) (.upstream | default dict) -}}
    {{- range $key, $value := dict "api_key" .api_key "engine_args.hf_token" (.engine_args).hf_token -}}
      {{- if and $value (not (regexMatch $variable (toString $value))) -}}
        {{- fail (printf "%s of the model %s %s" $key $model.name $cure) -}}
      {{- end -}}
    {{- end -}}
    {{- if and (has .type (list "tgi" "vllm-http" "sglang" "llamacpp")) (not .url) -}}
      {{- fail (printf "the %s backend of the model %s needs a url" .type $model.name) -}}
    {{- end -}}
    {{- if regexMatch "//[^/]*@" (.url | default "") -}}
      {{- fail (printf "a url of the model %s holds credentials. Use api_key" $model.name) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if and .Values.tgi.enabled (not (has .Values.tgi.model $names)) -}}
  {{- fail (printf "tgi.model is %s, which is none of: %s" .Values.tgi.model (join ", " $names)) -}}
{{- end -}}
{{- if ge (int .Values.tgi.maxInputTokens) (int .Values.tgi.maxTotalTokens) -}}
  {{- fail "tgi.maxInputTokens must be less than tgi.maxTotalTokens" -}}
{{- end -}}
{{- range .Values.models }}{{ range .adapters }}{{ $names = append $names .name }}{{ end }}{{ end -}}
{{- $served := $names -}}
{{- range $alias := .Values.aliases -}}
  {{- if has .name $names }}{{ fail (printf "the name of the alias %s is used twice" .name) }}{{ end -}}
  {{- $names = append $names .name -}}
  {{- $targets := .fallbacks | default list -}}
  {{- if kindIs "string" .to }}{{ $targets = append $targets .to }}{{ else }}{{ $targets = concat $targets (keys .to) }}{{ end -}}
  {{- range $targets -}}
    {{- if not (has . $served) }}{{ fail (printf "the alias %s names the model %s, which is not in models" $alias.name .) }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- if and .Values.tls.existingSecret .Values.server.tls }}{{ fail "set tls.existingSecret or server.tls, not both" }}{{ end -}}
{{- $seen := list -}}
{{- range $key := $auth.keys -}}
  {{- if has .name $seen }}{{ fail (printf "auth.keys has two keys named %s" .name) }}{{ end -}}
  {{- $seen = append $seen .name -}}
  {{- range .models -}}
    {{- if not (has . $names) }}{{ fail (printf "the key %s names the model %s, which is not in models or aliases" $key.name .) }}{{ end -}}
  {{- end -}}
{{- end -}}

{{- $ownImage := or .Values.image.tag .Values.image.digest -}}
{{- range include "gateway.engines" . | fromJsonArray -}}
  {{- if gt (int $.Values.server.workers) 1 -}}
    {{- fail (printf "each of server.workers would load its own %s engine. Use one worker" .backend.type) -}}
  {{- end -}}
  {{- if and (eq .backend.type "vllm") (not $.Values.gpus) (not $ownImage) -}}
    {{- fail "a vllm backend needs gpus" -}}
  {{- end -}}
  {{- if and (eq .backend.type "ctranslate2") $.Values.gpus (not $ownImage) -}}
    {{- fail "the gpu image has no ctranslate2. Set gpus to 0, or image.tag to an image that has it" -}}
  {{- end -}}
  {{- range .backend.devices -}}
    {{- if ge (int .) (int $.Values.gpus) -}}
      {{- fail (printf "devices names GPU %v, counting from 0, but gpus is %v" . $.Values.gpus) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- $workloads := dict "" .Values -}}
{{- if .Values.tgi.enabled }}{{ $_ := set $workloads "tgi." .Values.tgi }}{{ end -}}
{{- range $prefix, $_ := $workloads -}}
  {{- if and .autoscaling.enabled .gpus (not .autoscaling.metrics) -}}
    {{- fail (printf "CPU use says little of a GPU pod's load: set %sautoscaling.metrics" $prefix) -}}
  {{- end -}}
  {{- range $label, $_ := .podLabels -}}
    {{- if hasKey (include "gateway.selector" (list $ "gateway") | fromYaml) $label -}}
      {{- fail (printf "%spodLabels cannot hold %s, by which the chart finds its pods" $prefix $label) -}}
    {{- end -}}
  {{- end -}}
  {{- $several := or .autoscaling.enabled (gt (int .replicas) 1) -}}
  {{- if and $several (or .cache.size .cache.existingClaim) (ne .cache.accessMode "ReadWriteMany") -}}
    {{- fail (printf "several pods share the cache's claim, so %scache.accessMode must be ReadWriteMany" $prefix) -}}
  {{- end -}}
{{- end -}}
{{- range list "gateway.yaml" "startup_probe.py" -}}
  {{- if hasKey $.Values.files . }}{{ fail (printf "files cannot hold %s, which the chart writes" .) }}{{ end -}}
{{- end -}}

{{- /* A running pod would only refuse the reload, and fail at its next start. */ -}}
{{- $paths := list -}}
{{- range $auth.keys }}{{ $paths = append $paths .key_file }}{{ end -}}
{{- range .Values.models -}}
  {{- $paths = append $paths .pins -}}
  {{- if ne (.chat_template | default "") "chatml" }}{{ $paths = append $paths .chat_template }}{{ end -}}
  {{- range .backends }}{{ $paths = append $paths .ca_file }}{{ end -}}
{{- end -}}
{{- range compact $paths -}}
  {{- $path := hasPrefix "/" . | ternary . (printf "/etc/gateway/%s" .) | clean -}}
  {{- $isThere := or (regexMatch `^~|\$\{` .) (ne (dir $path) "/etc/gateway") (hasKey $.Values.files (base $path)) -}}
  {{- range $.Values.extraVolumeMounts }}{{ if eq (clean .mountPath) $path }}{{ $isThere = true }}{{ end }}{{ end -}}
  {{- if not $isThere -}}
    {{- fail (printf "the configuration names the file %s, which is not in `files`. Add it: --set-file 'files.%s=PATH'" . (base $path | replace "." `\.`)) -}}
  {{- end -}}
{{- end -}}
