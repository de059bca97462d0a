image:
  # None is published. Build deploy/Dockerfile, and push it where your nodes can pull it.
  repository: gpustat-svc
  tag: "" # The chart's appVersion.
  pullSecrets: []

agent:
  port: 50051 # On each node's own address, where the extender looks for it.
  # NVIDIA's runtime brings the GPUs and libnvidia-ml.so.1, without using up a replica.
  runtimeClassName: nvidia
  nodeSelector: {} # If empty, the GPU Operator's label, nvidia.com/gpu.present=true.
  tolerations:
    - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
  priorityClassName: ""
  resources:
    requests: { cpu: 20m, memory: 96Mi }
    limits: { memory: 512Mi }
  extraArgs: []

  # Each of these takes something of the host. With none, the agent runs as nobody.
  # Which pod holds which replica. It mounts the kubelet's PodResources socket, which needs UID 0.
  placements: true
  kubeletRoot: /var/lib/kubelet
  # Whose each process is. It takes the host's PID namespace and, for pods' names, /var/log/pods.
  tenants: true
  # Checks of the CDI specs. It mounts the host's / read-only, to see the files that they name.
  cdi: false

  # The device plugin's ConfigMap, if it is in this namespace. It tells time-slicing from MPS.
  devicePluginConfig:
    name: ""
    key: ""

# Every connection to an agent is by mutual TLS. Unless you name Secrets of your own, each with
# tls.crt, tls.key and the other side's ca.crt, the chart makes them once, to last ten years.
tls:
  agentSecret: ""
  clientSecret: ""
  serverName: gpustat-agent # The name in your agentSecret's certificate. The chart's has this one.

metrics:
  enabled: false
  port: 9400
  # For the Prometheus Operator: a PodMonitor, and a PrometheusRule with alerts.yaml.
  operator: false
  labels: {} # Those by which your Prometheus selects them.

# A second kube-scheduler, with the extender beside it. Pods choose it by schedulerName.
scheduler:
  enabled: false
  name: gpustat
  image: "" # Of kube-scheduler, at your cluster's version.
  defaultGpuMemory: "" # Such as 4Gi. Without it, shared nodes refuse pods that declare nothing.
  nodeSelector: {}
  tolerations: []
  resources:
    requests: { cpu: 100m, memory: 128Mi }
  extender:
    resources:
      requests: { cpu: 100m, memory: 192Mi }
    extraArgs: []
