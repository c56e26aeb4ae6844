{{/*
A Secret of random keys. Takes a dict: root ($), name and entries.

It is a hook, because a rollback would give an ordinary object its old keys back. A hook is deleted and made again,
so it is left out while the Secret is as it should be. An entry that is no longer wanted gets a new value and stays,
so that the pods of a rollback can start, and the key that was taken away does not return.
*/}}
{{- define "gateway.generatedSecret" -}}
{{- $live := lookup "v1" "Secret" .root.Release.Namespace .name -}}
{{- $annotations := dig "metadata" "annotations" dict $live -}}
{{- $generated := get $annotations "verbatim-gateway/generated" | splitList "," | compact -}}
{{- $all := concat $generated .entries | uniq -}}
{{- $data := deepCopy ($live.data | default dict) -}}
{{- range $all -}}
  {{- if not (and (has . $.entries) (hasKey $data .)) -}}
    {{- $_ := set $data . (printf "sk-%s" (randAlphaNum 40) | b64enc) -}}
  {{- end -}}
{{- end -}}
{{- if not (and (deepEqual $data $live.data) (eq (len $all) (len $generated))) -}}
{{- $own := dict "helm.sh/hook" "pre-install,pre-upgrade" "verbatim-gateway/generated" (join "," $all) -}}
{{- /* Or Helm would delete the Secret of an older chart, where it was an ordinary object. */ -}}
{{- $_ := set $own "helm.sh/resource-policy" "keep" -}}
{{- $labels := include "gateway.labels" (list .root "gateway") | fromYaml -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .name }}
  labels: {{- merge $labels (dig "metadata" "labels" dict $live) | toYaml | nindent 4 }}
  annotations: {{- merge $own (omit $annotations "kubectl.kubernetes.io/last-applied-configuration") | toYaml | nindent 4 }}
data: {{- toYaml $data | nindent 2 }}
{{- end -}}
{{- end }}
