{{- if .Values.tgi.enabled }}
{{- $tgi := .Values.tgi }}
{{- $name := printf "%s-tgi" (include "gateway.name" .) }}
{{- $workload := dict "root" . "name" $name "component" "tgi" "values" $tgi "drainSeconds" $tgi.drainSeconds }}
{{- $model := dict }}
{{- range .Values.models }}{{ if eq .name $tgi.model }}{{ $model = . }}{{ end }}{{ end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "gateway.labels" (list . "tgi") | nindent 4 }}
spec:
  {{- /* Headless, so that the gateway verifies and balances each pod itself. */}}
  clusterIP: None
  selector: {{- include "gateway.selector" (list . "tgi") | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "gateway.labels" (list . "tgi") | nindent 4 }}
spec:
  {{- include "workload.deploymentSpec" $workload | nindent 2 }}
  template:
    metadata:
      labels: {{- include "workload.podLabels" $workload | nindent 8 }}
      {{- with $tgi.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "workload.podSpec" $workload | nindent 6 }}
      containers:
        - name: tgi
          image: "{{ $tgi.image.repository }}:{{ $tgi.image.tag }}{{ with $tgi.image.digest }}@{{ . }}{{ end }}"
          imagePullPolicy: {{ $tgi.image.pullPolicy }}
          args:
            - --model-id
            - {{ $model.model | quote }}
            {{- with $model.revision }}
            - --revision
            - {{ . | quote }}
            {{- end }}
            {{- with $tgi.quantize }}
            - --quantize
            - {{ . | quote }}
            {{- end }}
            - --num-shard={{ max 1 $tgi.gpus }}
            - --max-input-tokens={{ int $tgi.maxInputTokens }}
            - --max-total-tokens={{ int $tgi.maxTotalTokens }}
            - --max-concurrent-requests={{ int $tgi.maxConcurrentRequests }}
            - --graceful-termination-timeout={{ int $tgi.drainSeconds }}
            {{- if $tgi.prefillLogprobs }}
            - --enable-prefill-logprobs
            {{- end }}
            {{- with $model.adapters }}
            {{- $adapters := list }}
            {{- range . }}
            {{- $path := required "an adapter needs a `path` for the TGI pool to load" .path }}
            {{- if regexMatch "[,=@]" (print .name $path) }}
            {{- fail (printf "the adapter %s: TGI takes no `,`, `=` or `@` in a name or a path" .name) }}
            {{- else if hasPrefix "/" $path }}
            {{- $adapters = append $adapters (printf "%s=%s" .name $path) }}
            {{- else if eq .name $path }}
            {{- $adapters = append $adapters $path }}
            {{- else }}
            {{- fail (printf "the adapter %s: TGI downloads an adapter only under its Hub id. Name it %s, or mount its folder with tgi.extraVolumeMounts and give that absolute `path`" .name $path) }}
            {{- end }}
            {{- end }}
            - --lora-adapters
            - {{ join "," $adapters | quote }}
            {{- end }}
            - --hostname=0.0.0.0
            - --port=8080
            - --usage-stats=off
            - --json-output
            {{- with $tgi.extraArgs }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: http, containerPort: 8080}
          env:
            - name: API_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "gateway.secretName" . | quote }}, key: tgi_api_key}
            {{- $overridden := false }}
            {{- range $tgi.extraEnv }}{{ if eq .name "LOG_LEVEL" }}{{ $overridden = true }}{{ end }}{{ end }}
            {{- if not $overridden }}
            {{- /* At `info` the launcher logs all its arguments, the API key among them. */}}
            - {name: LOG_LEVEL, value: "info,text_generation_launcher=warn"}
            {{- end }}
            {{- include "workload.env" $workload | indent 12 }}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add $tgi.startupSeconds 4) 5 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          {{- include "workload.container" $workload | nindent 10 }}
          volumeMounts:
            - {name: cache, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
            {{- with $tgi.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
        {{- with $tgi.extraContainers }}{{ toYaml . | nindent 8 }}{{ end }}
      volumes: {{- include "workload.volumes" $workload | nindent 8 }}
{{- include "workload.companions" $workload }}
{{- end }}
