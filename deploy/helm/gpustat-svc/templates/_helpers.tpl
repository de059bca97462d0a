{{- define "gpustat.name" -}}
{{ .Values.fullnameOverride | default .Release.Name | trunc 50 | trimSuffix "-" }}
{{- end }}

{{/* The user's labels for every object, as a JSON object. The argument is the root context. */}}
{{- define "gpustat.commonLabels" -}}
{{ .Values.commonLabels | default dict | toJson }}
{{- end }}

{{/* The labels of a component. The argument is a list of the root context and the component's name. */}}
{{- define "gpustat.labels" -}}
app.kubernetes.io/name: gpustat-svc
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The `image` and `imagePullPolicy` of a container. */}}
{{- define "gpustat.image" -}}
{{- $image := .Values.image }}
{{- $name := printf "%s:%v" $image.repository ($image.tag | default .Chart.AppVersion) -}}
image: {{ list $name $image.digest | compact | join "@" | quote }}
{{- with $image.pullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
{{- end }}

{{/* A pod's labels: the user's, and those that select it. The list also has the component's values. */}}
{{- define "gpustat.podLabels" -}}
{{- $own := include "gpustat.labels" (initial .) | fromYaml -}}
{{ merge $own ((last .).podLabels | default dict) | toJson }}
{{- end }}

{{- define "gpustat.agentSecret" -}}
{{ .Values.tls.agentSecret | default (printf "%s-agent-tls" (include "gpustat.name" .)) }}
{{- end }}

{{- define "gpustat.clientSecret" -}}
{{ .Values.tls.clientSecret | default (printf "%s-client-tls" (include "gpustat.name" .)) }}
{{- end }}

{{/* The name in the agents' certificate. For the chart's own it is fixed, because upgrades keep it. */}}
{{- define "gpustat.serverName" -}}
{{ if .Values.tls.agentSecret }}{{ .Values.tls.serverName }}{{ else }}gpustat-agent{{ end }}
{{- end }}

{{- define "gpustat.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: { drop: [ALL] }
{{- end }}

{{/* The options with which the extender and the controller call the agents. */}}
{{- define "gpustat.clientArgs" -}}
- --agent-port={{ .Values.agent.port }}
- --tls-ca=/etc/gpustat/tls/ca.crt
- --tls-cert=/etc/gpustat/tls/tls.crt
- --tls-key=/etc/gpustat/tls/tls.key
- --tls-server-name={{ include "gpustat.serverName" . }}
- --log-format=json
{{- end }}

{{/* Where and as whom a Deployment's pod runs. The list has the root context and its values. */}}
{{- define "gpustat.deploymentPod" -}}
enableServiceLinks: false
imagePullSecrets: {{ toJson (first .).Values.image.pullSecrets }}
nodeSelector: {{ toJson (last .).nodeSelector }}
{{- with (last .).affinity }}
affinity: {{ toJson . }}
{{- end }}
tolerations: {{ toJson (last .).tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  runAsGroup: 65534
  fsGroup: 65534
  seccompProfile: { type: RuntimeDefault }
{{- end }}
