{{- $name := include "gateway.name" . }}
{{- $workload := dict "root" . "name" $name "component" "gateway" "values" .Values "drainSeconds" .Values.server.drain_seconds "beforeStop" "kill -USR2 1" }}
{{- $hasEngine := include "gateway.engines" . | fromJsonArray | empty | not }}
{{- $keys := include "gateway.secretKeys" . | fromJsonArray }}
{{- $mountsKeys := and $keys .Values.auth.reloadKeys }}
{{- $scheme := eq (include "gateway.scheme" .) "https" | ternary ", scheme: HTTPS" "" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "gateway.labels" (list . "gateway") | nindent 4 }}
spec:
  {{- include "workload.deploymentSpec" $workload | nindent 2 }}
  template:
    metadata:
      labels: {{- include "workload.podLabels" $workload | nindent 8 }}
      annotations:
        checksum/config: {{ include "gateway.restartChecksum" . | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "workload.podSpec" $workload | nindent 6 }}
      containers:
        - name: gateway
          image: {{ include "gateway.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve, --config, /etc/gateway/gateway.yaml]
          ports:
            - {name: http, containerPort: 8000}
          env:
            {{- range .Values.auth.reloadKeys | ternary list $keys }}
            - name: {{ include "gateway.keyVariable" . }}
              valueFrom:
                secretKeyRef: {name: {{ include "gateway.secretName" $ | quote }}, key: {{ .name | quote }}}
            {{- end }}
            {{- if .Values.tgi.enabled }}
            - name: TGI_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "gateway.secretName" . | quote }}, key: tgi_api_key}
            {{- end }}
            {{- if not (.Values.extraEnv | toJson | contains `"name":"XDG_STATE_HOME"`) }}
            {{- /* The counts of quotas. A claim keeps them beyond the pod, but several pods must not write one file. */}}
            - {name: XDG_STATE_HOME, value: {{ eq .Values.cache.accessMode "ReadWriteMany" | ternary "/tmp/state" "/cache/state" }}}
            {{- end }}
            {{- include "workload.env" $workload | indent 12 }}
          startupProbe:
            exec:
              command:
                - python3
                - -I
                - /etc/gateway/startup_probe.py
                - --pod={{ include "gateway.scheme" . }}://127.0.0.1:8000
                - --service={{ include "gateway.url" . }}
                {{- if $hasEngine }}
                - --has-engine
                {{- end }}
                {{- with include "gateway.adminKey" . }}
                {{- if $mountsKeys }}
                - --key-file=/etc/gateway-keys/{{ . }}
                {{- else }}
                - --key-variable={{ include "gateway.keyVariable" (dict "name" .) }}
                {{- end }}
                {{- end }}
            periodSeconds: 5
            timeoutSeconds: 30
            failureThreshold: {{ div (add .Values.startupSeconds 4) 5 }}
          readinessProbe:
            {{- /* A pod that serves nothing stays in the Service to say why, unless another pod's engine may work. */}}
            {{- $mayBeSpared := and $hasEngine (include "gateway.hasSeveralPods" .) }}
            httpGet: {path: {{ if $mayBeSpared }}/readyz{{ else }}/healthz{{ end }}, port: http{{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http{{ $scheme }}}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          {{- include "workload.container" $workload | nindent 10 }}
          volumeMounts:
            {{- /* The whole folder: a subPath mount never sees a change. */}}
            - {name: config, mountPath: /etc/gateway, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
            {{- if $mountsKeys }}
            - {name: gateway-keys, mountPath: /etc/gateway-keys, readOnly: true}
            {{- end }}
            {{- if include "gateway.monitorSecret" . }}
            - {name: gateway-monitor, mountPath: /etc/gateway-monitor, readOnly: true}
            {{- end }}
            {{- if .Values.tls.existingSecret }}
            - {name: gateway-tls, mountPath: /etc/gateway-tls, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
        {{- with .Values.extraContainers }}{{ toYaml . | nindent 8 }}{{ end }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: tmp
          emptyDir: {}
        {{- if $mountsKeys }}
        - name: gateway-keys
          secret:
            secretName: {{ include "gateway.secretName" . | quote }}
            {{- /* Named, so that a new key restarts the pods: the ConfigMap could reach them before its file does. */}}
            items:
              {{- range $keys }}
              - {key: {{ .name | quote }}, path: {{ .name | quote }}}
              {{- end }}
        {{- end }}
        {{- with include "gateway.monitorSecret" . }}
        - name: gateway-monitor
          secret: {secretName: {{ . }}, items: [{key: key, path: key}]}
        {{- end }}
        {{- with .Values.tls.existingSecret }}
        - name: gateway-tls
          secret: {secretName: {{ . | quote }}}
        {{- end }}
        {{- include "workload.volumes" $workload | nindent 8 }}
{{- include "workload.companions" $workload }}
