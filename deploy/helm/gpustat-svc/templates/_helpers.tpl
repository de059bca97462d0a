{{- define "gpustat.name" -}}
{{ .Values.fullnameOverride | default .Release.Name | trunc 50 | trimSuffix "-" }}
{{- end }}

{{/* The user's labels for every object, as a JSON object. The argument is the root context. */}}
{{- define "gpustat.commonLabels" -}}
{{ .Values.commonLabels | default dict | toJson }}
{{- end }}

{{/* The labels that select a component's pods. The list has the root context and its name. */}}
{{- define "gpustat.selectorLabels" -}}
app.kubernetes.io/name: gpustat-svc
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The labels of a component's objects, as a JSON object. The list is that of selectorLabels. */}}
{{- define "gpustat.labels" -}}
{{- $common := include "gpustat.commonLabels" (first .) | fromJson -}}
{{ mergeOverwrite $common (include "gpustat.selectorLabels" . | fromYaml) | toJson }}
{{- end }}

{{/* The common labels and some more, which win. The list has the root context and those. */}}
{{- define "gpustat.commonLabelsWith" -}}
{{- $common := include "gpustat.commonLabels" (first .) | fromJson -}}
{{ mergeOverwrite $common (last . | default dict) | toJson }}
{{- end }}

{{/* A pod's labels: the user's, and those that select it. The list also has the component's values. */}}
{{- define "gpustat.podLabels" -}}
{{- $given := include "gpustat.commonLabelsWith" (list (first .) (last .).podLabels) | fromJson -}}
{{ mergeOverwrite $given (include "gpustat.selectorLabels" (initial .) | fromYaml) | toJson }}
{{- end }}

{{/* An image's name, moved to global.imageRegistry. The list has the root context and the name. */}}
{{- define "gpustat.inRegistry" -}}
{{- with ((first .).Values.global).imageRegistry }}
{{- /* The first part of a name is a registry if it has a dot or a port, or is localhost. */}}
{{- trimSuffix "/" . }}/{{ regexReplaceAll "^(localhost|[^/]*[.:][^/]*)/" (last $) "" }}
{{- else }}
{{- last . }}
{{- end }}
{{- end }}

{{/* The `image` and `imagePullPolicy` of a container. */}}
{{- define "gpustat.image" -}}
{{- $image := .Values.image }}
{{- $repository := include "gpustat.inRegistry" (list . $image.repository) }}
{{- $name := printf "%s:%v" $repository ($image.tag | default .Chart.AppVersion) -}}
image: {{ list $name $image.digest | compact | join "@" | quote }}
{{- with $image.pullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
{{- end }}

{{/* A pod's `imagePullSecrets`. Parent charts give theirs as names or as objects. */}}
{{- define "gpustat.pullSecrets" -}}
{{- $secrets := .Values.image.pullSecrets | default list }}
{{- range (.Values.global).imagePullSecrets }}
{{- $secrets = append $secrets (ternary (dict "name" .) . (kindIs "string" .)) }}
{{- end }}
{{- uniq $secrets | toJson }}
{{- end }}

{{/* These tolerations and those for the controller's taints, which only running pods can end. */}}
{{- define "gpustat.tolerations" -}}
{{- $own := dict "key" "gpustat-svc/unhealthy" "operator" "Exists" "effect" "NoSchedule" }}
{{- $full := merge (dict "key" "gpustat-svc/overcommitted") $own }}
{{- concat (. | default list) (list $own $full) | uniq | toJson }}
{{- end }}

{{- define "gpustat.agentSecret" -}}
{{ .Values.tls.agentSecret | default (printf "%s-agent-tls" (include "gpustat.name" .)) }}
{{- end }}

{{- define "gpustat.clientSecret" -}}
{{ .Values.tls.clientSecret | default (printf "%s-client-tls" (include "gpustat.name" .)) }}
{{- end }}

{{/* The Secret with the certificate that Prometheus shows to the agents. */}}
{{- define "gpustat.prometheusSecret" -}}
{{- $tls := .Values.tls }}
{{- $tls.prometheusSecret | default $tls.clientSecret | default (printf "%s-prometheus-tls" (include "gpustat.name" .)) }}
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
imagePullSecrets: {{ include "gpustat.pullSecrets" (first .) }}
nodeSelector: {{ toJson (last .).nodeSelector }}
{{- with (last .).affinity }}
affinity: {{ toJson . }}
{{- end }}
tolerations: {{ include "gpustat.tolerations" (last .).tolerations }}
{{- with (last .).priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  runAsGroup: 65534
  fsGroup: 65534
  seccompProfile: { type: RuntimeDefault }
{{- end }}
