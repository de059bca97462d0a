"""Parses the node labels that GPU Feature Discovery or GKE sets to describe sharing.

NVIDIA's labels are made in https://github.com/NVIDIA/k8s-device-plugin/tree/v0.20.0/internal/lm
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpustat_svc._base.errors import InputError
from gpustat_svc._base.text import quoted
from gpustat_svc.agent.hostfiles.documents import decode_document
from gpustat_svc.agent.tenants.replicas.source_report import (
    GKE_STRATEGIES,
    MAX_REPLICAS,
    MIG_STRATEGIES,
    AdvertisedResource,
)
from gpustat_svc.model.resources import GPU, PREFIX, SHARED
from gpustat_svc.v1.config_pb2 import (
    SHARING_STRATEGY_MPS,
    SHARING_STRATEGY_TIME_SLICING,
    SHARING_STRATEGY_UNSPECIFIED,
    SharingStrategy,
)

_GKE_PREFIX = "cloud.google.com/gke-"
_STRATEGIES = {"time-slicing": SHARING_STRATEGY_TIME_SLICING, "mps": SHARING_STRATEGY_MPS}
_LABEL = re.compile(r"([-\w./]+)(?:=(.*))?", re.ASCII)
_YAML_OR_JSON = re.compile(r"^ *\{|^(apiVersion|kind|metadata):", re.MULTILINE)


@dataclass
class Labels:
    """What a node's labels say about sharing."""

    strategy: SharingStrategy.ValueType = SHARING_STRATEGY_UNSPECIFIED
    mig_strategy: str = ""
    # This names the config in the plugin's ConfigMap that applies to this node.
    config_key: str = ""
    # This is the label nvidia.com/gpu.count. On a node with several GPU models it counts only one.
    device_count: int | None = None
    # The keys are the resources' names without the `.shared` that `renameByDefault` adds.
    resources: dict[str, AdvertisedResource] = field(default_factory=dict)


def parse(data: bytes) -> Labels:
    """Return the labels in `key=value` lines, a Node or a NodeFeature. Raises InputError."""
    text = decode_document(data)
    given = _parse_object(text) if _YAML_OR_JSON.search(text) else _parse_lines(text)
    strategy = given.get(f"{GPU}.sharing-strategy", "")
    labels = Labels(
        config_key=given.get(f"{PREFIX}device-plugin.config", ""),
        device_count=_number(given, f"{GPU}.count"),
        strategy=_STRATEGIES.get(strategy, SHARING_STRATEGY_UNSPECIFIED),
    )
    if (mig_strategy := given.get(f"{PREFIX}mig.strategy", "")) in MIG_STRATEGIES:
        labels.mig_strategy = mig_strategy
    for key in given:
        resource, _, attribute = key.rpartition(".")
        is_nvidia_resource = resource == GPU or resource.startswith(f"{PREFIX}mig-")
        # A GPU in MIG mode has 0 replicas, and is left out.
        if is_nvidia_resource and attribute == "replicas" and (count := _number(given, key)):
            # Sharing is marked in one of two ways: the product label ends in -SHARED, or else the
            # resource's name ends in `.shared`. Without a product label, the first is assumed.
            product = given.get(f"{resource}.product", "-SHARED")
            suffix = SHARED if count > 1 and not product.endswith("-SHARED") else ""
            labels.resources[resource] = AdvertisedResource(resource + suffix, count)
    if count := _number(given, f"{_GKE_PREFIX}max-shared-clients-per-gpu"):
        # GKE advertises MIG devices as nvidia.com/gpu too, as NVIDIA's `single` strategy does.
        labels.resources, labels.mig_strategy = {GPU: AdvertisedResource(GPU, count)}, "single"
        strategy = given.get(f"{_GKE_PREFIX}gpu-sharing-strategy", "")
        labels.strategy = GKE_STRATEGIES.get(strategy, SHARING_STRATEGY_UNSPECIFIED)
    return labels


def _number(given: Mapping[str, str], key: str) -> int | None:
    """Return a label's value as a number, or None if it is not set. Raises InputError."""
    if (text := given.get(key)) is None:
        return None
    if not re.fullmatch("[0-9]{1,7}", text) or int(text) > MAX_REPLICAS:
        raise InputError(f"{key} must be a whole number up to {MAX_REPLICAS:,}, not {quoted(text)}")
    return int(text)


def _parse_lines(text: str) -> dict[str, str]:
    """Return the `key=value` pairs in a text.

    The downward API puts values in quotes, and `kubectl get node --show-labels` prints a table
    with commas between the pairs.
    """
    given = {}
    lines = [line.partition("#")[0] for line in text.splitlines()]
    if (rows := [line.split() for line in lines if line.strip()]) and rows[0][-1] == "LABELS":
        if len(rows) != 2:
            raise InputError(f"it lists {len(rows) - 1} nodes, and must list only this one")
        lines = ["", rows[1][-1]]
    for number, line in enumerate(lines, start=1):
        for entry in " ".join(line.split()).replace(" = ", "=").replace(",", " ").split():
            if not (match := _LABEL.fullmatch(entry)):
                raise InputError(f"line {number}: {quoted(entry)} is not key=value")
            given[match[1]] = (match[2] or "").strip("\"'")
    return given


def _parse_object(text: str) -> dict[str, str]:
    """Return the labels of a Node or a NodeFeature, or those in `{key: value}` form."""
    # The import is here so that a node with a plain labels file never loads PyYAML.
    from gpustat_svc.agent.tenants.replicas.manifests import load_objects

    found = []
    for item in load_objects(text):
        if not (item.find("kind") or item.find("metadata")):
            found.append(item.value)
        elif labels := item.find("spec", "labels") or item.find("metadata", "labels"):
            found.append(labels.value)
    if len(found) != 1 or not isinstance(found[0], dict):
        raise InputError("it must hold one Node or NodeFeature, with labels")
    entries = found[0].items()
    return {key: n.as_text(key) for key, n in entries if isinstance(n.value, str | int | float)}
