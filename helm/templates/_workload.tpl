{{/*
What the gateway's Deployment and TGI's have in common. Each template takes a dict:
root ($), name, component, values (the top level, or `tgi`), drainSeconds, and perhaps beforeStop (a shell command).
*/}}

{{- define "workload.deploymentSpec" -}}
{{- if not .values.autoscaling.enabled -}}
replicas: {{ .values.replicas }}
{{ end -}}
progressDeadlineSeconds: {{ add .values.startupSeconds .drainSeconds 600 }}
strategy:
  type: RollingUpdate
  {{- /* A new pod cannot start while the old one holds the GPUs or the volume that it needs. */}}
  {{- $cache := .values.cache }}
  {{- $exclusiveCache := and (or $cache.size $cache.existingClaim) (ne $cache.accessMode "ReadWriteMany") }}
  {{- if or .values.gpus $exclusiveCache }}
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- else }}
  rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  {{- end }}
selector:
  matchLabels: {{- include "gateway.selector" (list .root .component) | nindent 4 }}
{{- end }}

{{- define "workload.podLabels" -}}
{{ include "gateway.selector" (list .root .component) }}
{{- with .values.podLabels }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "workload.podSpec" -}}
serviceAccountName: {{ include "gateway.serviceAccount" .root }}
automountServiceAccountToken: false
{{- /* A Service called "vllm" would otherwise set VLLM_PORT, which vLLM reads. */}}
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add .values.preStopSeconds (ceil .drainSeconds) 30 }}
securityContext: {{- toYaml .values.podSecurityContext | nindent 2 }}
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" }}
{{- with get $.values $key }}
{{ $key }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{- define "workload.container" -}}
{{- $resources := deepCopy .values.resources -}}
{{- if .values.gpus -}}
  {{- $resources = merge (dict "limits" (dict .values.gpuResource .values.gpus)) $resources -}}
{{- end -}}
resources: {{- toYaml $resources | nindent 2 }}
securityContext: {{- toYaml .values.securityContext | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
lifecycle:
  preStop:
    exec:
      {{- with .beforeStop }}
      command: [sh, -c, "{{ . }}; sleep {{ $.values.preStopSeconds }}"]
      {{- else }}
      command: [sleep, {{ .values.preStopSeconds | quote }}]
      {{- end }}
{{- end }}

{{- define "workload.env" -}}
{{- with .root.Values.hubToken.existingSecret }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ . | quote }}, key: {{ $.root.Values.hubToken.key | quote }}}
{{- end }}
{{- with .values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "workload.volumes" -}}
- name: shm
  emptyDir: {medium: Memory, sizeLimit: {{ .values.shmSize | quote }}}
- name: cache
  {{- if or .values.cache.existingClaim .values.cache.size }}
  persistentVolumeClaim: {claimName: {{ .values.cache.existingClaim | default (printf "%s-cache" .name) | quote }}}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- with .values.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* The cache's claim, the disruption budget and the autoscaler. */}}
{{- define "workload.companions" -}}
{{- $labels := include "gateway.labels" (list .root .component) -}}
{{- if and .values.cache.size (not .values.cache.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .name }}-cache
  labels: {{- $labels | nindent 4 }}
spec:
  accessModes: [{{ .values.cache.accessMode }}]
  {{- with .values.cache.storageClass }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests: {storage: {{ .values.cache.size | quote }}}
{{- end }}
{{- if .values.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .name }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- /* Not minAvailable: with one replica, that would block a node's drain for ever. */}}
  maxUnavailable: {{ .values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "gateway.selector" (list .root .component) | nindent 6 }}
{{- end }}
{{- if .values.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ .name }}
  labels: {{- $labels | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ .name }}}
  minReplicas: {{ .values.autoscaling.minReplicas }}
  maxReplicas: {{ .values.autoscaling.maxReplicas }}
  metrics:
    {{- with .values.autoscaling.metrics }}
    {{- toYaml . | nindent 4 }}
    {{- else }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
    {{- end }}
{{- end }}
{{- end }}
