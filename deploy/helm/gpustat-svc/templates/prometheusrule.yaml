{{/* This rule is not in alerts.yaml, where it would always fire for those who run no controller. */}}
{{- define "gpustat.controllerDown" -}}
alert: GpuControllerDown
expr: absent(gpustat_controller_info)
for: 5m
labels: { severity: critical }
annotations:
  summary: The GPU controller cannot be scraped, so the nodes' conditions and taints may be stale.
  description: Look at the Deployment {{ include "gpustat.name" . }}-controller in {{ .Release.Namespace }}.
{{- end }}
{{- $values := .Values.metrics.prometheusRule | default dict }}
{{- if ternary $values.enabled .Values.metrics.operator (kindIs "bool" $values.enabled) }}
{{- $text := .Files.Get "alerts.yaml" }}
{{- range $name, $value := $values.thresholds }}
{{- $text = regexReplaceAll (printf "[0-9]+ # %s" $name) $text (printf "%v # %s" $value $name) }}
{{- end }}
{{- $group := (fromYaml $text).groups | first }}
{{- $all := append $group.rules (include "gpustat.controllerDown" . | fromYaml) }}
{{- $disabled := $values.disabled | default list }}
{{- if not (.Values.controller).enabled }}
{{- $disabled = append $disabled "GpuControllerDown" }}
{{- end }}
{{- $rules := list }}
{{- $unknown := $disabled }}
{{- range $all }}
{{- $unknown = without $unknown .alert }}
{{- if not (has .alert $disabled) }}
{{- /* An AlertmanagerConfig receives only the alerts that have its own namespace. */}}
{{- $labels := merge (dict "namespace" $.Release.Namespace) (.labels | default dict) }}
{{- $rules = append $rules (set . "labels" $labels) }}
{{- end }}
{{- end }}
{{- with $unknown }}
{{- fail (printf "metrics.prometheusRule.disabled has %s, which is no alert." (first .)) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gpustat.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "gpustat.commonLabelsWith" (list . .Values.metrics.labels) }}
spec:
  groups: {{- list (set $group "rules" $rules) | toYaml | nindent 4 }}
{{- end }}
