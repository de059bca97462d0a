"""One config of NVIDIA's device plugin, read as its v0.20 reads it, or of GKE's."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpustat_svc.errors import InputError
from gpustat_svc.formats.go_yaml import YamlNode, expect, mismatch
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
    SHARING_STRATEGY_NONE,
    SHARING_STRATEGY_TIME_SLICING,
    SharingStrategy,
)

GKE_KEY = "GPUSharingConfig"
TOP_KEYS = ("version", "flags", "sharing", "resources", "imex")

# The later wins.
_STRATEGIES = {"timeSlicing": SHARING_STRATEGY_TIME_SLICING, "mps": SHARING_STRATEGY_MPS}
_RESOURCE = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?")
_DEVICE = re.compile(r"[0-9]+(:[0-9]+)?|(GPU|MIG|MIG-GPU)-[-0-9a-fA-F]{32,36}(/[0-9]+/[0-9]+)?")
_MAX_NAME_LENGTH = 63
_MAX_MPS_REPLICAS = 48


@dataclass
class PluginConfig:
    strategy: SharingStrategy.ValueType = SHARING_STRATEGY_NONE
    mig_strategy: str = ""  # Empty where the file does not say.
    # By the resource's name before any renaming.
    shared: Mapping[str, AdvertisedResource] = field(default_factory=dict)
    # What the plugin passes over, each as a clause with its line.
    ignored: list[str] = field(default_factory=list)


def parse(document: YamlNode) -> PluginConfig:
    """Raises InputError where the plugin would refuse it."""
    config = PluginConfig()
    if isinstance(document.value, dict) and GKE_KEY in document.value:
        _read_gke(document.value, config)
        return config
    top = _fields(document, "the config", TOP_KEYS, config)
    if (version := top.get("version")) and version.value not in ("v1", ""):
        raise mismatch("v1", version, "version")
    if (resources := top.get("resources")) and resources.value:
        config.ignored.append(f"line {resources.line}: `resources` outside `sharing` has no effect")
    if flags := top.get("flags"):
        given = expect(dict, "a mapping", flags, "flags")
        for key, node in given.items():
            if key.lower() == "migstrategy" and node.value is not None:
                config.mig_strategy = mig_strategy(node)
            elif difflib.get_close_matches(key[:40].lower(), ["migstrategy"], cutoff=0.85):
                config.ignored.append(f"line {node.line}: {quoted(key)} is not migStrategy")
    sharing = _fields(top["sharing"], "sharing", [*_STRATEGIES], config) if "sharing" in top else {}
    for key, strategy in _STRATEGIES.items():
        if key in sharing:
            config.strategy, config.shared = strategy, _shared(sharing[key], key, config)
    if len(sharing) > 1:
        config.ignored.append(f"line {sharing['timeSlicing'].line}: `mps` overrides `timeSlicing`")
    return config


def mig_strategy(node: YamlNode) -> str:
    if node.value not in MIG_STRATEGIES:
        raise mismatch("none, single or mixed", node, "migStrategy")
    return str(node.value)


def _shared(block: YamlNode, key: str, config: PluginConfig) -> dict[str, AdvertisedResource]:
    flags = ("renameByDefault", "failRequestsGreaterThanOne")
    fields = _fields(block, key, (*flags, "resources"), config, exact=True)
    given = {f: expect(bool, "true or false", fields[f], f) for f in flags if f in fields}
    entries = "resources" in fields and expect(list, "a list", fields["resources"], "resources")
    if not entries:
        raise InputError(f"line {block.line}: {key} needs a list of `resources`")
    shared = {}
    for entry in entries:
        name, replica_count = _resource(entry, config)
        if key == "mps" and replica_count > _MAX_MPS_REPLICAS:
            raise InputError(f"line {entry.line}: MPS allows {_MAX_MPS_REPLICAS} replicas at most")
        if name in shared:
            raise InputError(f"line {entry.line}: {name} is listed twice")
        shared[name] = AdvertisedResource(
            name + SHARED * given.get("renameByDefault", False), replica_count
        )
    return shared


def _resource(entry: YamlNode, config: PluginConfig) -> tuple[str, int]:
    keys = ("name", "replicas", "rename", "devices")
    fields = _fields(entry, "each resource", keys, config, exact=True)
    for key in keys[:2]:
        if key not in fields:
            raise InputError(f"line {entry.line}: a resource needs `{key}`")
    if rename := fields.get("rename"):
        _name(rename, "rename")
        config.ignored.append(f"line {rename.line}: `rename` has no effect; renameByDefault has")
    if (devices := fields.get("devices")) and devices.value != "all":
        _check_devices(devices)
        config.ignored.append(f"line {devices.line}: `devices` has no effect: all are shared")
    return _name(fields["name"], "name"), _replica_count(fields["replicas"], "replicas", least=2)


def _name(node: YamlNode, key: str) -> str:
    short = expect(str, "text", node, key).removeprefix(PREFIX)
    if not _RESOURCE.fullmatch(short) or len(PREFIX + short) > _MAX_NAME_LENGTH:
        raise mismatch(f"a name like {GPU}, of {_MAX_NAME_LENGTH} characters at most", node, key)
    return f"{PREFIX}{short}"


def _replica_count(node: YamlNode, key: str, least: int) -> int:
    value = node.value
    if isinstance(value, str) and value.strip().isdecimal():
        raise mismatch("a number without quotes", node, key)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or not least <= value <= MAX_REPLICAS:
        raise mismatch(f"a whole number from {least} to {MAX_REPLICAS:,}", node, key)
    return value


def _check_devices(node: YamlNode) -> None:
    if isinstance(node.value, list):
        valid = all(_DEVICE.fullmatch(str(item.value)) for item in node.value)
    else:
        valid = type(node.value) is int and node.value > 0
    if not valid:
        raise mismatch("all, a count above 0, or a list of indices and UUIDs", node, "devices")


def _read_gke(top: Mapping[str, YamlNode], config: PluginConfig) -> None:
    keys = ("GPUSharingStrategy", "MaxSharedClientsPerGPU")
    fields = _fields(top[GKE_KEY], GKE_KEY, keys, config)
    config.mig_strategy = "single"  # It offers MIG devices as nvidia.com/gpu.
    if not (strategy := fields.get(keys[0])) or strategy.value == "":
        return
    if not isinstance(strategy.value, str) or strategy.value not in GKE_STRATEGIES:
        raise mismatch(" or ".join(GKE_STRATEGIES), strategy, keys[0])
    config.strategy = GKE_STRATEGIES[strategy.value]
    clients = fields.get(keys[1], YamlNode(None, strategy.line))
    config.shared = {GPU: AdvertisedResource(GPU, _replica_count(clients, keys[1], least=1))}


def _fields(
    node: YamlNode, key: str, known: Sequence[str], config: PluginConfig, *, exact: bool = False
) -> dict[str, YamlNode]:
    """Those that are known and not null. Go matches keys in any case, unless it looks them up."""
    spellings = {name if exact else name.lower(): name for name in known}
    fields = {}
    for name, child in expect(dict, "a mapping", node, key).items():
        if not (spelling := spellings.get(name if exact else name.lower())):
            near = difflib.get_close_matches(name[:40], known, n=1)
            hint = f" (did you mean {near[0]}?)" if near else ""
            config.ignored.append(f"line {child.line}: {quoted(name)} is no field of {key}{hint}")
        elif child.value is not None:
            fields[spelling] = child
    return fields
