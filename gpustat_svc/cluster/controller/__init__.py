"""The controller, which tells Kubernetes what the agents know about their GPUs' health.

`verdicts` judges a node's GPUs, and `device_taints` says which DeviceTaintRules follow from that. `cache`
holds what the watches have seen, and `reconciler` writes the difference for one node.
"""
