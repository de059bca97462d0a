{{- $agent := .Values.agent }}
{{- $root := or $agent.placements $agent.tenants $agent.cdi $agent.kernelLog | default false }}
{{- $stateDir := $agent.stateDir | default (ternary "/var/lib/gpustat-svc" "" $root) }}
{{- $nodes := $agent.nodeSelector | default (dict "nvidia.com/gpu.present" "true") | deepCopy }}
{{- if $agent.gpuOperatorClient }}
{{- $_ := set $nodes "nvidia.com/gpu.deploy.client" "true" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "gpustat.name" . }}-agent
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "gpustat.labels" (list . "agent") }}
spec:
  selector:
    matchLabels: {{- include "gpustat.selectorLabels" (list . "agent") | nindent 6 }}
  # NVIDIA's runtime may refuse to start the agent on a node whose driver is dead. With Kubernetes'
  # default of one node at a time, that node would stop the rollout.
  {{- $rolling := dict "type" "RollingUpdate" "rollingUpdate" (dict "maxUnavailable" "25%") }}
  updateStrategy: {{ $agent.updateStrategy | default $rolling | toJson }}
  template:
    metadata:
      labels: {{ include "gpustat.podLabels" (list . "agent" $agent) }}
      {{- with $agent.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      # A Service named gpustat would set GPUSTAT_* variables, which the agent reads as options.
      enableServiceLinks: false
      hostPID: {{ $agent.tenants }}
      {{- with $agent.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      {{- with $agent.priorityClassName }}
      priorityClassName: {{ . }}
      {{- end }}
      imagePullSecrets: {{ include "gpustat.pullSecrets" . }}
      nodeSelector: {{ toJson $nodes }}
      {{- with $agent.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      tolerations: {{ include "gpustat.tolerations" $agent.tolerations }}
      securityContext:
        runAsNonRoot: {{ not $root }}
        runAsUser: {{ ternary 0 65534 $root }}
        runAsGroup: 65534
        fsGroup: 65534
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: agent
          {{- include "gpustat.image" . | nindent 10 }}
          args:
            - serve
            - --listen=0.0.0.0:{{ $agent.port }}
            - --listen=unix:/run/gpustat/gpustat.sock
            - --tls-cert=/etc/gpustat/tls/tls.crt
            - --tls-key=/etc/gpustat/tls/tls.key
            - --tls-client-ca=/etc/gpustat/tls/ca.crt
            - --pause-file=/run/gpustat/pause
            - --log-format=json
            {{- if .Values.metrics.enabled }}
            - --http=0.0.0.0:{{ .Values.metrics.port }}
            {{- if .Values.metrics.plain }}
            - --http-plain
            {{- end }}
            {{- end }}
            {{- with $agent.expectGpus }}
            - --expect-gpus={{ int . }}
            {{- end }}
            {{- if $agent.kernelLog }}
            - --kernel-log=/dev/kmsg
            {{- end }}
            {{- if $agent.placements }}
            - --kubelet-socket=/run/pod-resources/kubelet.sock
            {{- end }}
            {{- if $agent.cdi }}
            - --host-root=/host
            {{- end }}
            {{- if $agent.devicePluginConfig.name }}
            - --device-plugin-config=/etc/gpustat/device-plugin
            {{- with $agent.devicePluginConfig.key }}
            - {{ printf "--device-plugin-config-key=%v" . | quote }}
            {{- end }}
            {{- end }}
            {{- range $agent.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - { name: NVIDIA_VISIBLE_DEVICES, value: all }
            - { name: NVIDIA_DRIVER_CAPABILITIES, value: utility }
            - { name: NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            # The probes and `kubectl exec` find the agent's socket through this variable.
            - { name: GPUSTAT_SERVER, value: "unix:/run/gpustat/gpustat.sock" }
            # This is a variable and not an option, so that `kubectl exec ... cordon` finds it too.
            - { name: STATE_DIRECTORY, value: /var/lib/gpustat-svc }
            {{- range $agent.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - { name: grpc, containerPort: {{ $agent.port }}, hostPort: {{ $agent.port }} }
            {{- if .Values.metrics.enabled }}
            - { name: metrics, containerPort: {{ .Values.metrics.port }} }
            {{- end }}
          # The kubelet's gRPC probes cannot present a client certificate, so these use the socket.
          # `config` needs no driver. An agent that reports a dead driver is doing its job, so the pod
          # is ready once it answers, and a rollout goes on past it.
          startupProbe:
            exec: { command: [gpustat-svc, config, --json] }
            periodSeconds: 3
            timeoutSeconds: 15
            failureThreshold: 40
          # A restart cannot repair the driver, with one exception. After a driver upgrade, only a
          # new container gets the new library.
          livenessProbe:
            exec:
              command:
                - sh
                - -c
                - state=`gpustat-svc config --json` && ! echo "$state" | grep -o '"code":"DRIVER_MISMATCH"'
            periodSeconds: 60
            timeoutSeconds: 15
          resources: {{ toJson $agent.resources }}
          {{- if $agent.kernelLog }}
          securityContext: { privileged: true, readOnlyRootFilesystem: true }
          {{- else }}
          securityContext: {{- include "gpustat.confined" . | nindent 12 }}
          {{- end }}
          volumeMounts:
            - { name: socket, mountPath: /run/gpustat }
            - { name: state, mountPath: /var/lib/gpustat-svc }
            - { name: tls, mountPath: /etc/gpustat/tls, readOnly: true }
            {{- if $agent.placements }}
            - { name: pod-resources, mountPath: /run/pod-resources, readOnly: true }
            {{- end }}
            {{- if $agent.cdi }}
            - { name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer }
            {{- else if $agent.tenants }}
            - { name: pod-logs, mountPath: /var/log/pods, readOnly: true }
            {{- end }}
            {{- if $agent.devicePluginConfig.name }}
            - { name: device-plugin, mountPath: /etc/gpustat/device-plugin, readOnly: true }
            {{- end }}
            {{- range $agent.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - { name: socket, emptyDir: {} }
        {{- if $stateDir }}
        - { name: state, hostPath: { path: {{ quote $stateDir }}, type: DirectoryOrCreate } }
        {{- else }}
        - { name: state, emptyDir: {} }
        {{- end }}
        - name: tls
          secret: { secretName: {{ include "gpustat.agentSecret" . }}, defaultMode: 0440 }
        {{- if $agent.placements }}
        # The whole directory is mounted, because the kubelet recreates the socket at each start.
        - name: pod-resources
          hostPath: { path: {{ $agent.kubeletRoot }}/pod-resources, type: Directory }
        {{- end }}
        {{- if $agent.cdi }}
        - { name: host, hostPath: { path: /, type: Directory } }
        {{- else if $agent.tenants }}
        - { name: pod-logs, hostPath: { path: /var/log/pods, type: Directory } }
        {{- end }}
        {{- with $agent.devicePluginConfig.name }}
        - { name: device-plugin, configMap: { name: {{ quote . }}, optional: true } }
        {{- end }}
        {{- range $agent.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
