# A program with its own agent on a Unix socket, which needs no port, TLS or host access.
# Kubernetes gives a GPU to only one container, here the agent's, so this suits a program that only
# monitors or schedules. A program that computes on the GPU should run the agent in the same
# container, or call the node's agent.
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
    runAsGroup: 65534 # Only the socket's owner and group can connect.
    seccompProfile: { type: RuntimeDefault }
  initContainers:
    - name: gpustat
      image: gpustat-svc:0.3.0
      restartPolicy: Always # As a sidecar, the agent starts before the program and stops after it.
      args: [serve, --listen=unix:/run/gpustat/gpustat.sock]
      env: &socket
        - { name: GPUSTAT_SERVER, value: "unix:/run/gpustat/gpustat.sock" }
      resources:
        limits: { nvidia.com/gpu: 1 } # The agent reports the GPUs that this container is given.
      startupProbe:
        exec: { command: [gpustat-svc, config, --json] }
        periodSeconds: 2
        timeoutSeconds: 15
        failureThreshold: 15
      securityContext: &confined
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL] }
      volumeMounts:
        - &mount { name: socket, mountPath: /run/gpustat }
        - { name: state, mountPath: /var/lib/gpustat-svc } # Faults outlast a restart of the agent.
  containers:
    - name: program # Put your program here. Clients find the socket through GPUSTAT_SERVER.
      image: gpustat-svc:0.3.0
      args: [watch, --json]
      env: *socket
      securityContext: *confined
      volumeMounts: [*mount]
  volumes:
    - { name: socket, emptyDir: {} }
    - { name: state, emptyDir: {} }
