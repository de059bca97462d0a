{{- $metrics := .Values.metrics }}
{{- if $metrics.operator }}
{{- if not $metrics.enabled }}
{{- fail "metrics.operator needs metrics.enabled." }}
{{- end }}
{{- $secret := include "gpustat.prometheusSecret" . }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "gpustat.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "gpustat.commonLabelsWith" (list . $metrics.labels) }}
spec:
  selector:
    matchLabels: {{- include "gpustat.selectorLabels" (list . "agent") | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      honorLabels: true # Otherwise Prometheus replaces a tenant's namespace and pod labels.
      {{- range $key, $value := pick $metrics "interval" "metricRelabelings" }}
      {{- with $value }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      relabelings:
        # This names the node of an agent that has never answered.
        - { action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node }
        {{- range $metrics.relabelings }}
        - {{ toJson . }}
        {{- end }}
        # Otherwise an idle or shared GPU would seem to belong to the agent's own pod.
        - { action: labeldrop, regex: namespace|pod|container }
      {{- if not $metrics.plain }}
      scheme: https
      tlsConfig:
        serverName: {{ include "gpustat.serverName" . }}
        ca: { secret: { name: {{ $secret }}, key: ca.crt } }
        cert: { secret: { name: {{ $secret }}, key: tls.crt } }
        keySecret: { name: {{ $secret }}, key: tls.key }
      {{- end }}
{{- if (.Values.controller).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "gpustat.name" . }}-controller
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "gpustat.commonLabelsWith" (list . $metrics.labels) }}
spec:
  selector:
    matchLabels: {{- include "gpustat.selectorLabels" (list . "controller") | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      honorLabels: true # Its label `node` names a GPU node, and not the one that it runs on.
      {{- range $key, $value := pick $metrics "interval" "relabelings" }}
      {{- with $value }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
{{- end }}
{{- end }}
{{- if ($metrics.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpustat.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "gpustat.commonLabelsWith" (list . $metrics.dashboard.labels) }}
  {{- with $metrics.dashboard.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
data:
  gpustat-svc.json: {{ .Files.Get "dashboard.json" | toJson }}
{{- end }}
