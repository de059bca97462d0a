image:
  # No image is published. Build deploy/Dockerfile, and push it where your nodes can pull it.
  repository: gpustat-svc
  tag: "" # If empty, the chart's appVersion is used.
  pullSecrets: []

agent:
  port: 50051 # A host port. The extender connects to it at each node's InternalIP.
  # NVIDIA's runtime gives the agent the GPUs and libnvidia-ml.so.1 without taking a replica.
  runtimeClassName: nvidia
  nodeSelector: {} # If empty, the GPU Operator's label nvidia.com/gpu.present=true is used.
  tolerations:
    - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
  priorityClassName: ""
  resources:
    requests: { cpu: 20m, memory: 96Mi }
    limits: { memory: 512Mi }
  extraArgs: []

  # The next three features need host access. With all three off, the agent runs as `nobody`.
  # Report which pod holds which replica. This mounts the kubelet's PodResources socket, which
  # needs UID 0.
  placements: true
  kubeletRoot: /var/lib/kubelet
  # Attribute each GPU process to its pod. This uses the host's PID namespace, and mounts
  # /var/log/pods to find the pods' names.
  tenants: true
  # Check the CDI specs. This mounts the host's / read-only, to see the files that they name.
  cdi: false

  # The directory on each node that keeps faults, cordons and events. If it is empty, an agent with
  # host access uses /var/lib/gpustat-svc. One without uses an emptyDir, which goes with its pod. If
  # you set it for such an agent, create the directory first, owned by UID 65534.
  stateDir: ""

  # The device plugin's ConfigMap, if it is in this namespace. With it, the agent can report
  # whether replicas use time-slicing or MPS.
  devicePluginConfig:
    name: ""
    key: ""

# Every connection to an agent uses mutual TLS. By default, the chart generates both Secrets once,
# valid for ten years. A Secret of your own needs tls.crt, tls.key and the other side's ca.crt.
tls:
  agentSecret: ""
  clientSecret: ""
  # The name in the certificate of your own agentSecret. The generated one is for gpustat-agent.
  serverName: gpustat-agent

metrics:
  enabled: false
  port: 9400
  # Create a PodMonitor, and a PrometheusRule from alerts.yaml, for the Prometheus Operator.
  operator: false
  labels: {} # The labels by which your Prometheus selects those two objects.

# A second kube-scheduler, with the extender beside it. Pods choose it by schedulerName.
scheduler:
  enabled: false
  name: gpustat
  image: "" # The kube-scheduler image, at your cluster's version.
  defaultGpuMemory: "" # Such as 4Gi. If empty, shared nodes reject pods with no gpu-memory.
  nodeSelector: {}
  tolerations: []
  resources:
    requests: { cpu: 100m, memory: 128Mi }
  extender:
    resources:
      requests: { cpu: 100m, memory: 192Mi }
    extraArgs: []
