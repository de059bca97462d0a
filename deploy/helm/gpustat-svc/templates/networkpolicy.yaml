{{- if (.Values.networkPolicy).enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "gpustat.name" . }}-agent
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "gpustat.labels" (list . "agent") }}
spec:
  podSelector:
    matchLabels: {{- include "gpustat.selectorLabels" (list . "agent") | nindent 6 }}
  # An agent opens no connection, so no egress is allowed.
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{ port: {{ .Values.agent.port }} }]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: gpustat-svc
              app.kubernetes.io/instance: {{ .Release.Name | quote }}
        {{- range .Values.networkPolicy.grpcFrom }}
        - {{ toJson . }}
        {{- end }}
    {{- if .Values.metrics.enabled }}
    - ports: [{ port: {{ .Values.metrics.port }} }]
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
{{- if (.Values.controller).enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "gpustat.name" . }}-controller
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "gpustat.labels" (list . "controller") }}
spec:
  podSelector:
    matchLabels: {{- include "gpustat.selectorLabels" (list . "controller") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: metrics }]
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
{{- end }}
