apiVersion: v1
kind: Pod
metadata:
  name: {{ include "gateway.name" . }}-test
  labels: {{- include "gateway.labels" (list . "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
    {{- /* An older Helm would delete the pod before `helm test --logs` has read it. */}}
    {{- $mayGo := semverCompare ">=4.2.0-0" .Capabilities.HelmVersion.Version }}
    helm.sh/hook-delete-policy: before-hook-creation{{ if $mayGo }},hook-succeeded,hook-failed{{ end }}
    helm.sh/hook-output-log-policy: hook-failed
spec:
  restartPolicy: Never
  serviceAccountName: {{ include "gateway.serviceAccount" . }}
  automountServiceAccountToken: false
  securityContext: {{- toYaml .Values.podSecurityContext | nindent 4 }}
  {{- /* On the gateway's nodes, which have the image already. */}}
  {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" }}
  {{- with get $.Values $key }}
  {{ $key }}: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- end }}
  containers:
    - name: test
      image: {{ include "gateway.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command:
        - python3
        - -c
        - |
          {{- .Files.Get "files/helm_test.py" | trim | nindent 10 }}
      env:
        - name: GATEWAY_URL
          value: {{ include "gateway.url" . }}
        {{- /* The kubelet takes up to about 90 seconds to give a pod a changed ConfigMap. */}}
        - {name: PATIENCE_SECONDS, value: "150"}
        - {name: CONFIG_SHA256, value: {{ printf "%s\n" (include "gateway.config" .) | sha256sum | quote }}}
        {{- with include "gateway.adminKey" . }}
        - name: GATEWAY_ADMIN_KEY
          valueFrom:
            secretKeyRef: {name: {{ include "gateway.secretName" $ | quote }}, key: {{ . | quote }}}
        {{- end }}
        {{- with .Values.tls.existingSecret }}
        - name: GATEWAY_CA
          valueFrom:
            secretKeyRef: {name: {{ . | quote }}, key: ca.crt, optional: true}
        {{- end }}
        {{- with include "gateway.clientKey" . | fromJson }}
        - name: GATEWAY_KEY
          valueFrom:
            secretKeyRef: {name: {{ include "gateway.secretName" $ | quote }}, key: {{ .name | quote }}}
        {{- end }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {memory: 64Mi}
      securityContext: {{- toYaml .Values.securityContext | nindent 8 }}
