"""The kube-scheduler extender, which keeps declared GPU memory within each GPU of a shared node.

    informers (nodes and pods) ─┬─► cluster ─► node_capacity ─► admission ─► extender ─► protocol
    agent (one for each node) ──┘              and budgets      (per pod)

A node is shared if it advertises more replicas than it has physical devices. The scheduler picks
the node, but the kubelet picks the replica later. So a pod is admitted only if it fits on every GPU
that it could be given.
"""
