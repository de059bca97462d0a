"""The kube-scheduler extender, which keeps declared GPU memory within each GPU of a shared node.

    api (nodes and pods, by watch) ─┬─► cluster ─► standing, rooms ─► admission ─► verbs ─► app
    agent (each node's, by stream) ─┘              (per node)         (per pod)

The scheduler picks the node, but the kubelet picks the replica, and nobody can know which. So a pod
is admitted only if it fits on every GPU that it could be given.
"""
