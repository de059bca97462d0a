fullnameOverride: "" # What the objects' names start with. If empty, it is the release's name.
commonLabels: {} # Labels for every object and pod.

# global.imageRegistry replaces the registry of every image, and global.imagePullSecrets are added.
image:
  # No image is published. Build deploy/Dockerfile, and push it where your nodes can pull it.
  repository: gpustat-svc
  tag: "" # If empty, the chart's appVersion is used.
  digest: "" # Such as sha256:4f5b..., which then decides instead of the tag.
  pullPolicy: "" # If empty, Kubernetes chooses.
  pullSecrets: []

agent:
  port: 50051 # A host port. The extender and the controller connect to it at each node's InternalIP.
  # NVIDIA's runtime gives the agent the GPUs and libnvidia-ml.so.1 without taking a replica.
  runtimeClassName: nvidia
  nodeSelector: {} # If empty, the GPU Operator's label nvidia.com/gpu.present=true is used.
  # Also select nvidia.com/gpu.deploy.client=true. GPU Operator 26.7 and later sets that label, and
  # removes the agent from a node while it upgrades the driver. With an older one, no agent would run.
  gpuOperatorClient: false
  affinity: {}
  # This tolerates every taint. Whatever you give, all the chart's pods tolerate gpustat-svc/unhealthy.
  tolerations:
    - { key: "", operator: Exists, effect: "" }
  priorityClassName: ""
  resources:
    requests: { cpu: 20m, memory: 96Mi }
    limits: { memory: 512Mi }
  # The number of GPUs that each selected node has. A node whose driver lists fewer gets the fault
  # GPU_MISSING. If the nodes differ, leave it unset or give the smallest number.
  expectGpus: null
  extraArgs: []
  env: [] # More variables, as in a container's spec.
  extraVolumes: []
  extraVolumeMounts: []
  podLabels: {}
  podAnnotations: {}
  updateStrategy: {} # If empty, a quarter of the nodes are updated at a time.

  # The next four features need host access. With all of them off, the agent runs as `nobody`.
  # Report which pod holds which replica. This mounts the kubelet's PodResources socket, which
  # needs UID 0.
  placements: true
  kubeletRoot: /var/lib/kubelet
  # Attribute each GPU process to its pod. This uses the host's PID namespace, and mounts
  # /var/log/pods to find the pods' names.
  tenants: true
  # Check the CDI specs. This mounts the host's / read-only, to see the files that they name.
  cdi: false
  # Also read XIDs from the kernel log. This makes the container privileged, because no lesser right
  # lets it open /dev/kmsg.
  kernelLog: false

  # The directory on each node that keeps faults, cordons and events. If it is empty, an agent with
  # host access uses /var/lib/gpustat-svc. One without uses an emptyDir, which goes with its pod. If
  # you set it for such an agent, create the directory first, owned by UID 65534.
  stateDir: ""

  # The device plugin's ConfigMap, if it is in this namespace. With it, the agent can report
  # whether replicas use time-slicing or MPS.
  devicePluginConfig:
    name: ""
    key: ""

# Every connection to an agent uses mutual TLS. By default, the chart generates its Secrets once,
# valid for ten years. A Secret of your own needs tls.crt, tls.key and the other side's ca.crt.
tls:
  agentSecret: ""
  clientSecret: ""
  # Prometheus's certificate, beside Secrets of your own. If empty, it uses your clientSecret.
  prometheusSecret: ""
  # The name in the certificate of your own agentSecret. The generated one is for gpustat-agent.
  serverName: gpustat-agent

metrics:
  enabled: false
  port: 9400
  plain: false # Serve them without TLS, to anyone who can reach the pod. gRPC keeps mutual TLS.
  operator: false # Create PodMonitors of the agents and the controller, for the Prometheus Operator.
  labels: {} # The labels by which your Prometheus selects PodMonitors and PrometheusRules.
  interval: "" # The scrape interval, such as 15s. If empty, it is Prometheus's own.
  relabelings: []
  metricRelabelings: [] # These apply only to the agents' metrics.
  # The alerts of alerts.yaml, and GpuControllerDown if the chart runs a controller.
  prometheusRule:
    enabled: null # If null, it follows `operator`.
    disabled: [] # The names of alerts to leave out.
    thresholds:
      readingAgeSeconds: 120 # GpuReadingsStale fires above this.
      freeMemoryPercent: 2 # SharedGpuNearlyFull fires below this.
      leaseOverrunMiB: 256 # GpuLeaseOverrun fires above this.
  # Put the Grafana dashboard in a ConfigMap, with the labels that Grafana's sidecar looks for.
  dashboard:
    enabled: false
    labels: { grafana_dashboard: "1" }
    annotations: {} # Such as the one by which the sidecar picks a folder.

# Admit only this release's pods to the agents' gRPC port. Some network plugins replace the source
# address of a connection to a host port, so you may have to add your nodes' addresses to grpcFrom.
networkPolicy:
  enabled: false
  grpcFrom: [] # More peers, as in an ingress rule's `from`.
  metricsFrom: [] # If empty, any peer may reach the agents' and the controller's metrics.

# A second kube-scheduler, with the extender beside it. Pods choose it by schedulerName.
scheduler:
  enabled: false
  name: gpustat
  image: "" # The kube-scheduler image, at your cluster's version.
  defaultGpuMemory: "" # Such as 4Gi. If empty, shared nodes reject pods with no gpu-memory.
  nodeSelector: {}
  affinity: {}
  tolerations: []
  podLabels: {}
  podAnnotations: {}
  resources:
    requests: { cpu: 100m, memory: 128Mi }
  extender:
    resources:
      requests: { cpu: 100m, memory: 192Mi }
    extraArgs: []

# Keeps the node condition GpuUnhealthy, and records Events. Run only one in a cluster.
controller:
  enabled: false
  # Also taint unhealthy and cordoned GPUs of NVIDIA's DRA driver. docs/kubernetes.md has the gates.
  taintDevices: false
  # Keep new pods off a node that has an unhealthy, cordoned or missing GPU, under any scheduler.
  taintNodes: false
  maxTaintedNodes: 10% # A number, or a percentage of the GPU nodes.
  # Keep the resource gpustat-svc/gpu-memory on each node whose GPUs are shared.
  advertiseMemory: false
  port: 9401 # For its liveness probe and its metrics, without TLS.
  priorityClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations: []
  podLabels: {}
  podAnnotations: {}
  resources:
    requests: { cpu: 50m, memory: 160Mi }
  extraArgs: []

# Admission policies that make pods request gpustat-svc/gpu-memory. They need advertiseMemory.
admission:
  enabled: false
  # Add what a pod lacks, and do not only refuse it. `auto` does so if the cluster has
  # MutatingAdmissionPolicy. With `helm template`, give true or false, and --kube-version.
  mutate: auto
  # The resources that may be replicas. Leave out those that your device plugin never shares.
  sharedResources: [nvidia.com/gpu, nvidia.com/gpu.shared, "nvidia.com/mig-*"]
  # KAI's own pods and the GPU Operator's validators request a replica, but use no memory.
  exemptNamespaces: [kube-system, kai-resource-reservation, kai-scale-adjust, gpu-operator]
