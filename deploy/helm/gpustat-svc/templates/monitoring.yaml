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
      scheme: https
      honorLabels: true # Otherwise Prometheus replaces a tenant's namespace and pod labels.
      tlsConfig:
        serverName: {{ include "gpustat.serverName" . }}
        ca: { secret: { name: {{ $secret }}, key: ca.crt } }
        cert: { secret: { name: {{ $secret }}, key: tls.crt } }
        keySecret: { name: {{ $secret }}, key: tls.key }
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gpustat.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson .Values.metrics.labels }}
spec: {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
