"""Parses one config of NVIDIA's device plugin, as its v0.20 does, or of GKE's device plugin.

The rules are those of https://github.com/NVIDIA/k8s-device-plugin/tree/v0.20.0/api/config/v1
"""

import difflib
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from gpustat_svc._base.errors import InputError
from gpustat_svc._base.text import quoted
from gpustat_svc.agent.hostfiles.formats.keys import match_key, suggest_key
from gpustat_svc.agent.hostfiles.formats.yaml_node import YamlNode
from gpustat_svc.agent.tenants.replicas.source_report import (
    GKE_STRATEGIES,
    MAX_REPLICAS,
    MIG_STRATEGIES,
    AdvertisedResource,
)
from gpustat_svc.model.resources import GPU, PREFIX, SHARED
from gpustat_svc.v1.config_pb2 import (
    SHARING_STRATEGY_MPS,
    SHARING_STRATEGY_NONE,
    SHARING_STRATEGY_TIME_SLICING,
    SharingStrategy,
)

GKE_KEY = "GPUSharingConfig"

_TOP_KEYS = ("version", "flags", "sharing", "resources", "imex")
# If a config has both blocks, the plugin uses the one that is later here.
_STRATEGIES = {"timeSlicing": SHARING_STRATEGY_TIME_SLICING, "mps": SHARING_STRATEGY_MPS}
# This says where each setting about sharing belongs.
_PLACES = {
    **dict.fromkeys(("renameByDefault", "failRequestsGreaterThanOne"), "sharing.timeSlicing"),
    **dict.fromkeys(("resources", "replicas"), "sharing.timeSlicing"),
    **dict.fromkeys(_STRATEGIES, "sharing"),
    "sharing": "the top level",
    "migStrategy": "flags",
}
_RESOURCE = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?")
_DEVICE = re.compile(r"[0-9]+(:[0-9]+)?|(GPU|MIG|MIG-GPU)-[-0-9a-fA-F]{32,36}(/[0-9]+/[0-9]+)?")
_MAX_NAME_LENGTH = 63
_MAX_MPS_REPLICAS = 48


@dataclass
class PluginConfig:
    """What a device plugin's config says about sharing."""

    strategy: SharingStrategy.ValueType = SHARING_STRATEGY_NONE
    mig_strategy: str = ""  # It is empty if the file sets none.
    # The keys are the resources' names before any renaming.
    shared: dict[str, AdvertisedResource] = field(default_factory=dict)
    # Each entry describes a part of the file that the plugin ignores, and starts with its line.
    ignored: list[str] = field(default_factory=list)


def parse(document: YamlNode) -> PluginConfig:
    """Return what the plugin makes of a config. Raises InputError if the plugin would refuse it."""
    if isinstance(document.value, dict) and GKE_KEY in document.value:
        return _parse_gke(document.value[GKE_KEY])
    config = PluginConfig()
    ignored = config.ignored
    top = _known_fields(document, "the config", _TOP_KEYS, ignored)
    if (version := top.get("version")) and version.value not in ("v1", ""):
        raise version.type_error("version", "v1")
    if (resources := top.get("resources")) and resources.value:
        ignored.append(f"line {resources.line}: `resources` outside `sharing` has no effect")
    for key, node in top["flags"].as_mapping("flags").items() if "flags" in top else ():
        if match_key(key, ["migStrategy"]) and node.value is not None:
            config.mig_strategy = parse_mig_strategy(node)
        elif difflib.get_close_matches(key[:40].lower(), ["migstrategy"], cutoff=0.85):
            ignored.append(f"line {node.line}: {quoted(key)} is not migStrategy")
    ignored += _misplaced_flags(top["flags"]) if "flags" in top else ()
    blocks = _known_fields(top.get("sharing", YamlNode({}, 1)), "sharing", _STRATEGIES, ignored)
    for key, strategy in _STRATEGIES.items():
        if key in blocks:
            config.strategy, config.shared = strategy, _parse_block(blocks[key], key, ignored)
    if len(blocks) > 1:
        ignored.append(f"line {blocks['timeSlicing'].line}: `mps` overrides `timeSlicing`")
    return config


def parse_mig_strategy(node: YamlNode) -> str:
    if node.value not in MIG_STRATEGIES:
        raise node.type_error("migStrategy", "none, single or mixed")
    return str(node.value)


def _misplaced_flags(flags: YamlNode, path: str = "flags") -> Iterator[str]:
    """Yield a description of each setting about sharing that stands under `flags` in vain.

    See https://github.com/NVIDIA/k8s-device-plugin/issues/1433
    """
    for key, node in flags.value.items() if isinstance(flags.value, dict) else ():
        name = match_key(key, _PLACES)
        if name and (place := _PLACES[name]) != path:
            yield f"line {node.line}: `{name}` has no effect under {path}; move it to {place}"
        elif section := match_key(key, ["plugin", "gfd"]):
            yield from _misplaced_flags(node, f"{path}.{section}")


def _parse_block(block: YamlNode, key: str, ignored: list[str]) -> dict[str, AdvertisedResource]:
    """Return the resources that a `timeSlicing` or `mps` block shares."""
    flag_keys = ("renameByDefault", "failRequestsGreaterThanOne")
    fields = _known_fields(block, key, (*flag_keys, "resources"), ignored, match_case=True)
    flags = {flag: fields[flag].as_bool(flag) for flag in flag_keys if flag in fields}
    if "resources" not in fields or not (entries := fields["resources"].as_list("resources")):
        raise InputError(f"line {block.line}: {key} needs a list of `resources`")
    suffix = SHARED if flags.get("renameByDefault") else ""
    shared = {}
    for entry in entries:
        name, replica_count = _parse_resource(entry, ignored)
        if key == "mps" and replica_count > _MAX_MPS_REPLICAS:
            raise InputError(f"line {entry.line}: MPS allows {_MAX_MPS_REPLICAS} replicas at most")
        if name in shared:
            raise InputError(f"line {entry.line}: {name} is listed twice")
        shared[name] = AdvertisedResource(name + suffix, replica_count)
    return shared


def _parse_resource(entry: YamlNode, ignored: list[str]) -> tuple[str, int]:
    """Return the name and the replica count in one entry of `resources`."""
    keys = ("name", "replicas", "rename", "devices")
    fields = _known_fields(entry, "each resource", keys, ignored, match_case=True)
    for key in ("name", "replicas"):
        if key not in fields:
            raise InputError(f"line {entry.line}: a resource needs `{key}`")
    # The plugin validates `rename` and `devices`, and then discards them.
    if rename := fields.get("rename"):
        _parse_name(rename, "rename")
        ignored.append(f"line {rename.line}: `rename` has no effect; use renameByDefault")
    if (devices := fields.get("devices")) and devices.value != "all":
        _check_devices(devices)
        ignored.append(f"line {devices.line}: `devices` has no effect, so all devices are shared")
    return _parse_name(fields["name"], "name"), _parse_count(fields["replicas"], "replicas", 2)


def _parse_name(node: YamlNode, key: str) -> str:
    """Return a resource name with its nvidia.com/ prefix, which the file may leave out."""
    short = node.value.removeprefix(PREFIX) if isinstance(node.value, str) else ""
    if not _RESOURCE.fullmatch(short) or len(PREFIX + short) > _MAX_NAME_LENGTH:
        raise node.type_error(key, f"a name like {GPU}, of {_MAX_NAME_LENGTH} characters at most")
    return PREFIX + short


def _parse_count(node: YamlNode, key: str, least: int) -> int:
    if isinstance(node.value, str) and node.value.strip().isdecimal():
        raise node.type_error(key, "a number without quotes")
    return node.as_int(key, least, MAX_REPLICAS)


def _check_devices(node: YamlNode) -> None:
    if isinstance(node.value, list):
        valid = all(_DEVICE.fullmatch(str(item.value)) for item in node.value)
    else:
        valid = type(node.value) is int and node.value > 0
    if not valid:
        raise node.type_error("devices", "all, a count above 0, or a list of indices and UUIDs")


def _parse_gke(block: YamlNode) -> PluginConfig:
    # GKE advertises MIG devices as nvidia.com/gpu, as NVIDIA's `single` strategy does.
    config = PluginConfig(mig_strategy="single")
    strategy_key, count_key = keys = ("GPUSharingStrategy", "MaxSharedClientsPerGPU")
    fields = _known_fields(block, GKE_KEY, keys, config.ignored)
    if (strategy := fields.get(strategy_key)) and strategy.value != "":
        if not isinstance(strategy.value, str) or strategy.value not in GKE_STRATEGIES:
            raise strategy.type_error(strategy_key, " or ".join(GKE_STRATEGIES))
        config.strategy = GKE_STRATEGIES[strategy.value]
        count = fields.get(count_key, YamlNode(None, strategy.line))
        config.shared = {GPU: AdvertisedResource(GPU, _parse_count(count, count_key, 1))}
    return config


def _known_fields(
    node: YamlNode, key: str, known: Collection[str], ignored: list[str], match_case: bool = False
) -> dict[str, YamlNode]:
    """Return a mapping's known fields that are not null, and add the unknown ones to `ignored`.

    `match_case` is for the mappings whose keys the plugin looks up itself, without Go's decoder.
    """
    fields = {}
    for name, child in node.as_mapping(key).items():
        spelling = match_key(name, known)
        if not spelling or (match_case and spelling != name):
            hint = suggest_key(name, known)
            ignored.append(f"line {child.line}: {quoted(name)} is not a field of {key}{hint}")
        elif child.value is not None:
            fields[spelling] = child
    return fields
