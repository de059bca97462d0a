# A program that asks its own agent over a Unix socket: no port, no TLS and nothing of the host's.
# Kubernetes gives a GPU to one container, so this suits a program that only watches or decides. One
# that computes should run the agent in its own container, or ask the node's.
apiVersion: v1
kind: Pod
metadata:
  name: gpustat-sidecar-example
spec:
  runtimeClassName: nvidia
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 65534
    runAsGroup: 65534 # The socket is for its owner and group.
    seccompProfile: { type: RuntimeDefault }
  initContainers:
    - name: gpustat
      image: gpustat-svc:0.1.0
      restartPolicy: Always # A sidecar: it is ready before the program starts, and outlasts it.
      args: [serve, --listen=unix:/run/gpustat/gpustat.sock]
      env: &socket
        - { name: GPUSTAT_SERVER, value: "unix:/run/gpustat/gpustat.sock" }
      resources:
        limits: { nvidia.com/gpu: 1 } # It shows the GPUs that this container is given.
      startupProbe:
        exec: { command: [gpustat-svc, config, --json] }
        periodSeconds: 2
        timeoutSeconds: 15
        failureThreshold: 15
      securityContext: &confined
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL] }
      volumeMounts: &mounts
        - { name: socket, mountPath: /run/gpustat }
  containers:
    - name: program # Yours goes here. The clients find the socket by GPUSTAT_SERVER.
      image: gpustat-svc:0.1.0
      args: [watch, --json]
      env: *socket
      securityContext: *confined
      volumeMounts: *mounts
  volumes:
    - { name: socket, emptyDir: {} }
