{{- $controller := .Values.controller | default dict }}
{{- range list "taintDevices" "taintNodes" "advertiseMemory" }}
{{- if and (get $controller .) (not $controller.enabled) }}
{{- fail (printf "controller.%s needs controller.enabled." .) }}
{{- end }}
{{- end }}
{{- if $controller.enabled }}
{{- $name := printf "%s-controller" (include "gpustat.name" .) }}
{{- $role := printf "%s-%s" .Release.Namespace $name }}
{{- $taints := printf "%s-taints" $role }}
{{- $port := $controller.port | default 9401 }}
{{- $labels := include "gpustat.labels" (list . "controller") }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" $name "namespace" .Release.Namespace) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ $labels }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels: {{ $labels }}
rules:
  - { apiGroups: [""], resources: [nodes], verbs: [list, watch] }
  - { apiGroups: [""], resources: [nodes/status], verbs: [patch] }
  {{- if or $controller.taintNodes $controller.advertiseMemory }}
  - { apiGroups: [""], resources: [nodes], verbs: [get, patch] }
  {{- end }}
  {{- if $controller.advertiseMemory }}
  - { apiGroups: [""], resources: [pods], verbs: [list, watch] }
  {{- end }}
{{- if $controller.taintDevices }}
---
# This role also owns the DeviceTaintRules, so the garbage collector removes them when it is deleted.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $taints }}
  labels: {{ $labels }}
rules:
  - { apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch] }
  - { apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [list, watch, create, delete] }
  - { apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [{{ $taints }}], verbs: [get] }
{{- end }}
{{- range ternary (list $role $taints) (list $role) ($controller.taintDevices | default false) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ . }}
  labels: {{ $labels }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ . }} }
subjects: {{ toJson $subjects }}
{{- end }}
---
# Events about nodes belong in the namespace `default`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role }}
  namespace: default
  labels: {{ $labels }}
rules:
  - { apiGroups: [""], resources: [events], verbs: [create] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $role }}
  namespace: default
  labels: {{ $labels }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role }} }
subjects: {{ toJson $subjects }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ $labels }}
spec:
  # Two controllers would each record every Event.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: {{- include "gpustat.selectorLabels" (list . "controller") | nindent 6 }}
  template:
    metadata:
      labels: {{ include "gpustat.podLabels" (list . "controller" $controller) }}
      {{- with $controller.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "gpustat.deploymentPod" (list . $controller) | nindent 6 }}
      containers:
        - name: controller
          {{- include "gpustat.image" . | nindent 10 }}
          args:
            - controller
            {{- include "gpustat.clientArgs" . | nindent 12 }}
            - --http=0.0.0.0:{{ $port }}
            {{- if $controller.taintDevices }}
            - --taint-devices
            - --taint-owner={{ $taints }}
            - --wait-for-device-taints
            {{- end }}
            {{- if $controller.taintNodes }}
            - --taint-nodes
            {{- with $controller.maxTaintedNodes }}
            - --max-tainted-nodes={{ . }}
            {{- end }}
            {{- end }}
            {{- if $controller.advertiseMemory }}
            - --advertise-memory
            {{- end }}
            {{- range $controller.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - { name: metrics, containerPort: {{ $port }} }
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $controller.resources }}
          securityContext: {{- include "gpustat.confined" . | nindent 12 }}
          volumeMounts:
            - { name: tls, mountPath: /etc/gpustat/tls, readOnly: true }
      volumes:
        - name: tls
          secret: { secretName: {{ include "gpustat.clientSecret" . }}, defaultMode: 0440 }
{{- end }}
