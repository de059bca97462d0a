{{- if .Values.metrics.operator }}
{{- if not .Values.metrics.enabled }}
{{- fail "metrics.operator needs metrics.enabled." }}
{{- end }}
{{- $secret := include "gpustat.clientSecret" . }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "gpustat.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson .Values.metrics.labels }}
spec:
  selector:
    matchLabels: {{- include "gpustat.labels" (list . "agent") | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      honorLabels: true # Otherwise Prometheus replaces a tenant's namespace and pod labels.
      {{- range $key, $value := pick .Values.metrics "interval" "relabelings" "metricRelabelings" }}
      {{- with $value }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- if not .Values.metrics.plain }}
      scheme: https
      tlsConfig:
        serverName: {{ include "gpustat.serverName" . }}
        ca: { secret: { name: {{ $secret }}, key: ca.crt } }
        cert: { secret: { name: {{ $secret }}, key: tls.crt } }
        keySecret: { name: {{ $secret }}, key: tls.key }
      {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gpustat.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson .Values.metrics.labels }}
spec: {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
{{- if (.Values.metrics.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpustat.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson .Values.metrics.dashboard.labels }}
data:
  gpustat-svc.json: {{ .Files.Get "dashboard.json" | toJson }}
{{- end }}
