"""Who shares the GPUs: how often each is advertised, which pods hold it, and whose processes run.

kubelet ────────────────────┐
documents ─► plugin_config ─┼─► statement ─► report ─► GetConfig
labels ─────────────────────┘
cgroups ─► origins: each process's pod or job, and its ancestors

`monitor` keeps the three sources up to date.
"""
