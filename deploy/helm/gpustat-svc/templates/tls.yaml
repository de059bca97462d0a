{{- if ne (empty .Values.tls.agentSecret) (empty .Values.tls.clientSecret) }}
{{- fail "tls.agentSecret and tls.clientSecret go together: give both or neither." }}
{{- end }}
{{- if and .Values.tls.prometheusSecret (not .Values.tls.agentSecret) }}
{{- fail "tls.prometheusSecret needs tls.agentSecret, whose ca.crt must trust it." }}
{{- end }}
{{- if not .Values.tls.agentSecret }}
{{- $names := dict "agent" (include "gpustat.agentSecret" .) "client" (include "gpustat.clientSecret" .) }}
{{- if and .Values.metrics.enabled (not .Values.metrics.plain) }}
{{- $_ := set $names "prometheus" (include "gpustat.prometheusSecret" .) }}
{{- end }}
{{- $data := dict }}
{{- range $side, $name := $names }}
{{- $_ := set $data $side (lookup "v1" "Secret" $.Release.Namespace $name).data }}
{{- end }}
{{- if not (and $data.agent $data.client) }}
{{- /* Agents and clients have separate CAs, so that an agent's key is not valid for a client. */}}
{{- $host := include "gpustat.serverName" . }}
{{- $agents := genCA "gpustat-svc agents" 3650 }}
{{- $clients := genCA "gpustat-svc clients" 3650 }}
{{- $agent := genSignedCert $host nil (list $host) 3650 $agents }}
{{- $client := genSignedCert "gpustat-client" nil nil 3650 $clients }}
{{- $_ := set $data "agent" (dict "tls.crt" (b64enc $agent.Cert) "tls.key" (b64enc $agent.Key) "ca.crt" (b64enc $clients.Cert)) }}
{{- $_ := set $data "client" (dict "tls.crt" (b64enc $client.Cert) "tls.key" (b64enc $client.Key) "ca.crt" (b64enc $agents.Cert)) }}
{{- $_ := unset $data "prometheus" }}
{{- end }}
{{- if not $data.prometheus }}
{{- /* Prometheus has a CA of its own, so that its certificate can be added or replaced alone. */}}
{{- $old := get $data.agent "prometheus-ca.crt" | b64dec }}
{{- $trusted := get $data.agent "ca.crt" | b64dec | replace $old "" }}
{{- $_ := unset $data.agent "prometheus-ca.crt" }}
{{- if $names.prometheus }}
{{- $ca := genCA "gpustat-svc scrapers" 3650 }}
{{- $own := genSignedCert "gpustat-prometheus" nil nil 3650 $ca }}
{{- $_ := set $data "prometheus" (dict "tls.crt" (b64enc $own.Cert) "tls.key" (b64enc $own.Key) "ca.crt" (get $data.client "ca.crt")) }}
{{- $_ := set $data.agent "prometheus-ca.crt" (b64enc $ca.Cert) }}
{{- $trusted = print $trusted $ca.Cert }}
{{- end }}
{{- $_ := set $data.agent "ca.crt" (b64enc $trusted) }}
{{- end }}
{{- range $side, $name := $names }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ include "gpustat.labels" (list $ $side) }}
data: {{- toYaml (get $data $side) | nindent 2 }}
{{- end }}
{{- end }}
