{{- define "gpustat.schedulerConfig" -}}
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection:
  leaderElect: true
  resourceName: {{ include "gpustat.name" . }}-leader
  resourceNamespace: {{ .Release.Namespace | quote }}
# By default, the extender gets only a sample of a large cluster's nodes, which may all be full.
percentageOfNodesToScore: 100
profiles:
  - schedulerName: {{ quote .Values.scheduler.name }}
extenders:
  # All pods go to the extender, because managedResources cannot list every MIG profile.
  - urlPrefix: http://127.0.0.1:50052
    filterVerb: filter
    preemptVerb: preempt
    bindVerb: bind
    nodeCacheCapable: true
    httpTimeout: 30s # A binding may wait for others to the same node.
    ignorable: false # With true, the scheduler would bind a pod that the extender has rejected.
{{- end }}
{{- if .Values.scheduler.enabled }}
{{- $scheduler := .Values.scheduler }}
{{- $name := printf "%s-scheduler" (include "gpustat.name" .) }}
# The scheduler would create this Lease itself, but Helm would then not remove it.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: {{ include "gpustat.name" . }}-leader
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "gpustat.labels" (list . "scheduler") }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "gpustat.labels" (list . "scheduler") }}
data:
  config.yaml: | {{- include "gpustat.schedulerConfig" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "gpustat.labels" (list . "scheduler") }}
spec:
  # The lock for each node is in the extender's memory, so two extenders must never run at once.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: {{- include "gpustat.selectorLabels" (list . "scheduler") | nindent 6 }}
  template:
    metadata:
      labels: {{ include "gpustat.podLabels" (list . "scheduler" $scheduler) }}
      {{- $checksum := dict "checksum/config" (include "gpustat.schedulerConfig" . | sha256sum) }}
      annotations: {{ merge $checksum ($scheduler.podAnnotations | default dict) | toJson }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "gpustat.deploymentPod" (list . $scheduler) | nindent 6 }}
      containers:
        - name: scheduler
          {{- $image := required "Set scheduler.image to kube-scheduler's image, at your cluster's version." $scheduler.image }}
          image: {{ include "gpustat.inRegistry" (list . $image) | quote }}
          command: [kube-scheduler, --config=/etc/scheduler/config.yaml]
          livenessProbe:
            httpGet: { path: /healthz, port: 10259, scheme: HTTPS }
            initialDelaySeconds: 15
          resources: {{ toJson $scheduler.resources }}
          securityContext: {{- include "gpustat.confined" . | nindent 12 }}
          volumeMounts:
            - { name: config, mountPath: /etc/scheduler, readOnly: true }
        - name: extender
          {{- include "gpustat.image" . | nindent 10 }}
          args:
            - extender
            - --listen=127.0.0.1:50052
            {{- include "gpustat.clientArgs" . | nindent 12 }}
            {{- with $scheduler.defaultGpuMemory }}
            - --default-gpu-memory={{ . }}
            {{- end }}
            {{- range $scheduler.extender.extraArgs }}
            - {{ quote . }}
            {{- end }}
          resources: {{ toJson $scheduler.extender.resources }}
          securityContext: {{- include "gpustat.confined" . | nindent 12 }}
          volumeMounts:
            - { name: tls, mountPath: /etc/gpustat/tls, readOnly: true }
      volumes:
        - { name: config, configMap: { name: {{ $name }} } }
        - name: tls
          secret: { secretName: {{ include "gpustat.clientSecret" . }}, defaultMode: 0440 }
{{- end }}
