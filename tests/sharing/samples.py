"""A device plugin config and node labels, as users write them."""

import textwrap

CONFIG = """\
version: v1
sharing:
  timeSlicing:
    resources:
    - name: nvidia.com/gpu
      replicas: 4
"""


LABELS = """\
nvidia.com/gpu.count=2
nvidia.com/gpu.product=NVIDIA-L4-SHARED
nvidia.com/gpu.replicas=4
nvidia.com/gpu.sharing-strategy=time-slicing
"""


def nested_configs(heading, indent, **configs):
    """Return YAML with each config as a block scalar under a heading."""
    blocks = (f"{key}: |\n{textwrap.indent(text, '  ')}" for key, text in configs.items())
    return heading + textwrap.indent("".join(blocks), " " * indent)


def config_map(**configs):
    return nested_configs("apiVersion: v1\nkind: ConfigMap\ndata:\n", 2, **configs)


def config_with_replicas(count):
    """Return `CONFIG` with another number of replicas."""
    return CONFIG.replace("4", str(count))
