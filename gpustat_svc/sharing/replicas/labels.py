"""The node's labels, as GPU Feature Discovery or GKE sets them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpustat_svc.common.files import decode_document
from gpustat_svc.errors import InputError
from gpustat_svc.model.resources import GPU, PREFIX, SHARED
from gpustat_svc.sharing.replicas.source_report import (
    GKE_STRATEGIES,
    MAX_REPLICAS,
    MIG_STRATEGIES,
    AdvertisedResource,
)
from gpustat_svc.text import quoted
from gpustat_svc.v1.config_pb2 import (
    SHARING_STRATEGY_MPS,
    SHARING_STRATEGY_TIME_SLICING,
    SHARING_STRATEGY_UNSPECIFIED,
    SharingStrategy,
)

_GKE = "cloud.google.com/gke-"
_STRATEGIES = {"time-slicing": SHARING_STRATEGY_TIME_SLICING, "mps": SHARING_STRATEGY_MPS}
_LABEL = re.compile(r"([-\w./]+)(?:=(.*))?", re.ASCII)
_OBJECT = re.compile(r"^ *\{|^(apiVersion|kind|metadata):", re.MULTILINE)


@dataclass
class Labels:
    strategy: SharingStrategy.ValueType = SHARING_STRATEGY_UNSPECIFIED
    mig_strategy: str = ""
    config_key: str = ""  # Which of a ConfigMap's configs the plugin uses here.
    device_count: int | None = None  # Of nvidia.com/gpu, and of one model only.
    # By the resource's name before any renaming.
    resources: dict[str, AdvertisedResource] = field(default_factory=dict)


def parse(data: bytes) -> Labels:
    """From `key=value` lines, or a Node or NodeFeature object. Raises InputError."""
    text = decode_document(data)
    given = _of_object(data) if _OBJECT.search(text) else _of_lines(text)
    labels = Labels(
        config_key=given.get(f"{PREFIX}device-plugin.config", ""),
        device_count=_number(given, f"{GPU}.count"),
        strategy=_STRATEGIES.get(given.get(f"{GPU}.sharing-strategy", ""), Labels.strategy),
    )
    if (mig_strategy := given.get(f"{PREFIX}mig.strategy", "")) in MIG_STRATEGIES:
        labels.mig_strategy = mig_strategy
    for key in given:
        resource, _, last = key.rpartition(".")
        ours = resource == GPU or resource.startswith(f"{PREFIX}mig-")
        # A GPU that is divided into MIG devices has 0.
        if ours and last == "replicas" and (count := _number(given, key)):
            product = given.get(f"{resource}.product", "-SHARED")
            renamed = count > 1 and not product.endswith("-SHARED")
            labels.resources[resource] = AdvertisedResource(resource + SHARED * renamed, count)
    if count := _number(given, f"{_GKE}max-shared-clients-per-gpu"):
        labels.resources, labels.mig_strategy = {GPU: AdvertisedResource(GPU, count)}, "single"
        strategy = given.get(f"{_GKE}gpu-sharing-strategy", "")
        labels.strategy = GKE_STRATEGIES.get(strategy, Labels.strategy)
    return labels


def _number(given: Mapping[str, str], key: str) -> int | None:
    if (text := given.get(key)) is None:
        return None
    if not re.fullmatch("[0-9]{1,7}", text) or int(text) > MAX_REPLICAS:
        raise InputError(f"{key} must be a whole number to {MAX_REPLICAS:,}, not {quoted(text)}")
    return int(text)


def _of_lines(text: str) -> dict[str, str]:
    """Quotes are the downward API's way, and commas that of `kubectl get --show-labels`."""
    given = {}
    lines = [line.partition("#")[0] for line in text.splitlines()]
    if (rows := [line.split() for line in lines if line.strip()]) and rows[0][-1] == "LABELS":
        if len(rows) != 2:
            raise InputError(f"it lists {len(rows) - 1} nodes, and must list only this one")
        lines = ["", rows[1][-1]]
    for number, line in enumerate(lines, start=1):
        entries = " ".join(line.split()).replace(" = ", "=").replace(",", " ")
        for entry in entries.split():
            if not (match := _LABEL.fullmatch(entry)):
                raise InputError(f"line {number}: {quoted(entry)} is not key=value")
            given[match[1]] = (match[2] or "").strip("\"'")
    return given


def _of_object(data: bytes) -> dict[str, str]:
    # Imported here: most nodes need never load PyYAML.
    from gpustat_svc.formats.go_yaml import as_text
    from gpustat_svc.sharing.replicas.manifests import dig, objects_in

    found = []
    for item in objects_in(data):
        is_object = dig(item, "kind") or dig(item, "metadata")
        labels = (
            (dig(item, "spec", "labels") or dig(item, "metadata", "labels")) if is_object else item
        )
        found += [labels.value] if labels else []
    if len(found) != 1 or not isinstance(found[0], dict):
        raise InputError("it must hold one Node or NodeFeature, with labels")
    values = {key: node.value for key, node in found[0].items()}
    return {key: as_text(v) for key, v in values.items() if isinstance(v, str | int | float)}
