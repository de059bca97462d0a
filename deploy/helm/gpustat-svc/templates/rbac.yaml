{{- if .Values.scheduler.enabled }}
{{- $name := printf "%s-scheduler" (include "gpustat.name" .) }}
{{- $prefix := printf "%s-%s" .Release.Namespace (include "gpustat.name" .) }}
{{- $extender := printf "%s-extender" $prefix }}
{{- $labels := include "gpustat.labels" (list . "scheduler") }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" $name "namespace" .Release.Namespace) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ $labels }}
---
# This role is all that the extender needs. The others are for the scheduler in the same pod.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $extender }}
  labels: {{ $labels }}
rules:
  - { apiGroups: [""], resources: [pods], verbs: [get, list, watch] }
  - { apiGroups: [""], resources: [nodes], verbs: [list, watch] }
  - { apiGroups: [""], resources: [pods/binding], verbs: [create] }
{{- range $suffix, $role := dict "extender" $extender "scheduler" "system:kube-scheduler" "volumes" "system:volume-scheduler" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $prefix }}-{{ $suffix }}
  labels: {{ $labels }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $role }} }
subjects: {{ toJson $subjects }}
{{- end }}
---
# The system:kube-scheduler role covers only the default scheduler's leader lease.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ $labels }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "gpustat.name" . }}-leader]
    verbs: [get, update]
{{- range list (list .Release.Namespace $name) (list "kube-system" "extension-apiserver-authentication-reader") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $prefix }}-{{ last . }}
  namespace: {{ first . | quote }}
  labels: {{ $labels }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ last . }} }
subjects: {{ toJson $subjects }}
{{- end }}
{{- end }}
