"""The controller, which tells Kubernetes what the agents know of their GPUs' health and memory.

Four modules say what a node should have: `verdicts` its condition, `device_taints` its
DeviceTaintRules, `node_taint` its own taint, and `memory` its resource. `cache` holds what the
watches have seen, and `reconciler` writes the difference for one node.
"""
