"""Applies CDI devices to an OCI config, step for step as the Go library does."""

import posixpath
import stat
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from gpustat_svc.cdi import nvidia
from gpustat_svc.cdi.oci import Config, ensure, get
from gpustat_svc.cdi.registry import Definition
from gpustat_svc.cdi.spec import DeviceNode, Edits, IntelRdt
from gpustat_svc.formats.limits import Uint32
from gpustat_svc.hostfs.host import FileStat, PathStatus


def collect(definitions: Sequence[Definition]) -> Edits:
    """Each file's shared edits come once, before its first device. A repeated device repeats."""
    edits, seen = Edits(), set()
    for _name, file, device in definitions:
        if file.path not in seen:
            seen.add(file.path)
            edits += file.parsed.spec.container_edits
        edits += device.container_edits
    return edits


def final_env(edits: Edits) -> list[str]:
    """Among the injected values of a variable, the last takes the place of the first."""
    return list({entry.partition("=")[0]: entry for entry in edits.env}.values())


def apply(config: Config, edits: Edits, look: Callable[[str], FileStat | PathStatus]) -> None:
    """`look` is lstat on the host. Where it fails, a runtime gives up, but this goes on."""
    if edits.env:  # A variable that the config has already stays too, before the new one.
        ensure(config, "process", "env", empty=[]).extend(final_env(edits))
    if edits.device_nodes:
        _add_nodes(config, [_completed(node, look(node.source)) for node in edits.device_nodes])
    for net in edits.net_devices:
        ensure(config, "linux", "netDevices", empty={})[net.host_interface_name] = {
            "name": net.name
        }
    if edits.mounts:
        _add_mounts(config, edits)
    for hook in edits.hooks:
        entry = _set(path=hook.path, args=list(hook.args), env=list(hook.env), timeout=hook.timeout)
        ensure(config, "hooks", hook.hook_name, empty=[]).append(entry)
    if edits.intel_rdt:
        ensure(config, "linux", empty={})["intelRdt"] = _intel_rdt(edits.intel_rdt)
    if gids := [gid for gid in dict.fromkeys(edits.additional_gids) if gid]:
        present = ensure(config, "process", "user", "additionalGids", empty=[])
        known = set(present)
        present += [gid for gid in gids if gid not in known]


def _completed(node: DeviceNode, found: FileStat | PathStatus) -> DeviceNode:
    if isinstance(found, FileStat) and found.node_type:
        if node.file_mode is None:
            node = replace(node, file_mode=Uint32(stat.S_IMODE(found.mode)))
        node = replace(node, type=node.type or found.node_type)
        # A major that the spec records is believed, however stale.
        return node if node.has_numbers else replace(node, major=found.major, minor=found.minor)
    if not node.major and (minor := nvidia.fixed_minor(node)) is not None:
        node = replace(node, major=nvidia.MAJOR, minor=minor)
    return replace(node, type=node.type or "c")


def _add_nodes(config: Config, nodes: list[DeviceNode]) -> None:
    user = get(config, "process", "user") or {}
    entries, rules = [], []
    for node in nodes:
        # Unknown numbers are left out, and get no rule: one without numbers would allow all.
        numbers = {"major": node.major, "minor": node.minor} if node.has_numbers else {}
        uid = (user.get("uid") or None) if node.uid is None else node.uid
        gid = (user.get("gid") or None) if node.gid is None else node.gid
        owner = _set(fileMode=node.file_mode, uid=uid, gid=gid)
        entries.append({"path": node.path, "type": node.type, **numbers, **owner})
        if node.has_numbers and node.type in ("b", "c"):
            access = node.permissions or "rwm"
            rules.append({"allow": True, "type": node.type, **numbers, "access": access})
    devices = ensure(config, "linux", "devices", empty=[])
    devices[:] = _replacing(devices, entries, "path")
    if rules:
        ensure(config, "linux", "resources", "devices", empty=[]).extend(rules)


def _add_mounts(config: Config, edits: Edits) -> None:
    added = (
        _set(destination=m.container_path, type=m.type, source=m.host_path, options=list(m.options))
        for m in edits.mounts
    )
    mounts = _replacing(config.get("mounts") or [], added, "destination")
    config["mounts"] = sorted(mounts, key=lambda mount: _depth(mount.get("destination") or ""))


def _replacing(present: list[Config], added: Iterable[Config], key: str) -> list[Config]:
    """Each added entry goes last, and removes the first with the same key."""
    entries: list[Config | None] = []
    places: dict[str, deque[int]] = defaultdict(deque)
    for entry in (*present, *added):
        same = places[entry.get(key) or ""]
        if same and len(entries) >= len(present):
            entries[same.popleft()] = None
        same.append(len(entries))
        entries.append(entry)
    return [entry for entry in entries if entry is not None]


def _depth(path: str) -> int:
    return posixpath.normpath(path).replace("//", "/").count("/")


def _intel_rdt(rdt: IntelRdt) -> Config:
    return _set(
        closID=rdt.clos_id,
        schemata=list(rdt.schemata or ()),
        l3CacheSchema=rdt.l3_cache_schema,
        memBwSchema=rdt.mem_bw_schema,
        enableMonitoring=rdt.enable_monitoring or None,
    )


def _set(**fields: Any) -> Config:
    """Without the empty ones, as Go writes it."""
    return {name: value for name, value in fields.items() if value not in (None, "", [])}
