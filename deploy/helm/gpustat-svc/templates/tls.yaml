{{- if ne (empty .Values.tls.agentSecret) (empty .Values.tls.clientSecret) }}
{{- fail "tls.agentSecret and tls.clientSecret go together: give both or neither." }}
{{- end }}
{{- if not .Values.tls.agentSecret }}
{{- $names := dict "agent" (include "gpustat.agentSecret" .) "client" (include "gpustat.clientSecret" .) }}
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
{{- end }}
{{- range $side, $name := $names }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "gpustat.labels" (list $ $side) | nindent 4 }}
data: {{- toYaml (get $data $side) | nindent 2 }}
{{- end }}
{{- end }}
