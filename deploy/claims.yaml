# Claim templates for NVIDIA's DRA driver with consumable capacity. Apply them in each namespace
# whose pods use them. docs/kubernetes.md shows such a pod.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-8000mi # Copy this one for each size that you need.
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            capacity: { requests: { memory: 8000Mi } }
---
# `count: 2` would be given the same GPU twice. Each GPU therefore has a request of its own, and the
# constraint keeps them apart: https://github.com/kubernetes/kubernetes/issues/140438
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: two-gpus-8000mi
spec:
  spec:
    devices:
      requests:
        - name: first
          exactly: &share
            deviceClassName: gpu.nvidia.com
            capacity: { requests: { memory: 8000Mi } }
        - name: second
          exactly: *share
      constraints:
        - distinctAttribute: gpu.nvidia.com/uuid
