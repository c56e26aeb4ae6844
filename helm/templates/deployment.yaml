{{- $name := include "gateway.name" . }}
{{- $workload := dict "root" . "name" $name "component" "gateway" "values" .Values "drainSeconds" .Values.server.drain_seconds }}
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
      labels: {{- include "gateway.selector" (list . "gateway") | nindent 8 }}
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
            {{- include "workload.env" $workload | indent 12 }}
          startupProbe:
            {{- /* A restart may cure an engine that never loads. It cannot cure a remote backend. */}}
            {{- $path := include "gateway.engines" . | fromJsonArray | empty | ternary "/healthz" "/readyz" }}
            httpGet: {path: {{ $path }}, port: http{{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add .Values.startupSeconds 4) 5 }}
          readinessProbe:
            httpGet: {path: /readyz, port: http{{ $scheme }}}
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
