{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "gateway.name" . }}
  labels: {{- include "gateway.labels" (list . "gateway") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "gateway.selector" (list . "gateway") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      from:
        - podSelector:
            matchLabels: {{- include "gateway.selector" (list . "test") | nindent 14 }}
        {{- with .Values.networkPolicy.from }}{{ toYaml . | nindent 8 }}{{ end }}
---
{{- /* A new pod asks the running ones what they serve. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "gateway.name" . }}-peers
  labels: {{- include "gateway.labels" (list . "gateway") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "gateway.selector" (list . "gateway") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      from:
        - podSelector:
            matchLabels: {{- include "gateway.selector" (list . "gateway") | nindent 14 }}
{{- end }}
{{- if and .Values.tgi.enabled .Values.tgi.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "gateway.name" . }}-tgi
  labels: {{- include "gateway.labels" (list . "tgi") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "gateway.selector" (list . "tgi") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      from:
        - podSelector:
            matchLabels: {{- include "gateway.selector" (list . "gateway") | nindent 14 }}
        {{- with .Values.tgi.networkPolicyFrom }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
