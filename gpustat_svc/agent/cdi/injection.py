"""Applies CDI devices to an OCI config, step for step as the Go library does.

The steps and their quirks are those of cache.go and container-edits.go in
https://github.com/cncf-tags/container-device-interface/tree/v1.1.0/pkg/cdi
"""

import posixpath
import stat
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from gpustat_svc.agent.cdi import nvidia
from gpustat_svc.agent.cdi.oci import Config, ensure, get
from gpustat_svc.agent.cdi.registry import Definition
from gpustat_svc.agent.cdi.spec import DeviceNode, Edits, IntelRdt
from gpustat_svc.agent.hostfiles.formats.limits import Uint32
from gpustat_svc.agent.hostfiles.host import FileStat, PathStatus


def collect_edits(definitions: Sequence[Definition]) -> Edits:
    """Return the edits of these devices, in order.

    A file's shared edits come once, before its first device. A repeated device is added again.
    """
    edits, seen = Edits(), set()
    for _name, file, device in definitions:
        if file.path not in seen:
            seen.add(file.path)
            edits += file.parsed.spec.container_edits
        edits += device.container_edits
    return edits


def final_env(edits: Edits) -> list[str]:
    """Return the variables to inject, each with its last value and in its first position."""
    return list({entry.partition("=")[0]: entry for entry in edits.env}.values())


def apply(config: Config, edits: Edits, look: Callable[[str], FileStat | PathStatus]) -> None:
    """Change the config by the edits. `look` returns what `lstat` gives for a path on the host.

    A runtime gives up if a device node is not on the host. This goes on, and the checks report it.
    """
    if edits.env:  # The library appends a variable even if the config has it already.
        ensure(config, "process", "env", empty=[]).extend(final_env(edits))
    if edits.device_nodes:
        _add_nodes(config, [_fill_in(node, look(node.source)) for node in edits.device_nodes])
    for net in edits.net_devices:
        interfaces = ensure(config, "linux", "netDevices", empty={})
        interfaces[net.host_interface_name] = {"name": net.name}
    if edits.mounts:
        _add_mounts(config, edits)
    for hook in edits.hooks:
        entry = _omit_empty(
            path=hook.path, args=list(hook.args), env=list(hook.env), timeout=hook.timeout
        )
        ensure(config, "hooks", hook.hook_name, empty=[]).append(entry)
    if edits.intel_rdt:
        ensure(config, "linux", empty={})["intelRdt"] = _intel_rdt(edits.intel_rdt)
    if gids := [gid for gid in dict.fromkeys(edits.additional_gids) if gid]:
        present = ensure(config, "process", "user", "additionalGids", empty=[])
        known = set(present)
        present += [gid for gid in gids if gid not in known]


def _fill_in(node: DeviceNode, found: FileStat | PathStatus) -> DeviceNode:
    """Return the node with the type, mode and numbers that the spec left for the host to give."""
    if isinstance(found, FileStat) and found.node_type:
        if node.file_mode is None:
            node = replace(node, file_mode=Uint32(stat.S_IMODE(found.mode)))
        node = replace(node, type=node.type or found.node_type)
        # The library uses the numbers in the spec even if they are stale.
        return node if node.has_numbers else replace(node, major=found.major, minor=found.minor)
    if not node.major and (minor := nvidia.fixed_minor(node)) is not None:
        node = replace(node, major=nvidia.MAJOR, minor=minor)
    return replace(node, type=node.type or "c")


def _add_nodes(config: Config, nodes: list[DeviceNode]) -> None:
    user = get(config, "process", "user") or {}
    entries, rules = [], []
    for node in nodes:
        # A node with unknown numbers gets no cgroup rule, since that rule would allow every device.
        numbers = {"major": node.major, "minor": node.minor} if node.has_numbers else {}
        uid = (user.get("uid") or None) if node.uid is None else node.uid
        gid = (user.get("gid") or None) if node.gid is None else node.gid
        owner = _omit_empty(fileMode=node.file_mode, uid=uid, gid=gid)
        entries.append({"path": node.path, "type": node.type, **numbers, **owner})
        if node.has_numbers and node.type in ("b", "c"):
            access = node.permissions or "rwm"
            rules.append({"allow": True, "type": node.type, **numbers, "access": access})
    devices = ensure(config, "linux", "devices", empty=[])
    devices[:] = _append_replacing(devices, entries, "path")
    if rules:
        ensure(config, "linux", "resources", "devices", empty=[]).extend(rules)


def _add_mounts(config: Config, edits: Edits) -> None:
    added = (
        _omit_empty(
            destination=m.container_path, type=m.type, source=m.host_path, options=list(m.options)
        )
        for m in edits.mounts
    )
    mounts = _append_replacing(config.get("mounts") or [], added, "destination")
    config["mounts"] = sorted(mounts, key=lambda mount: _depth(mount.get("destination") or ""))


def _append_replacing(present: list[Config], added: Iterable[Config], key: str) -> list[Config]:
    """Return both lists as one, in which each added entry removes the first with the same `key`."""
    entries: list[Config | None] = []
    positions: dict[str, deque[int]] = defaultdict(deque)
    for entry in (*present, *added):
        same = positions[entry.get(key) or ""]
        if same and len(entries) >= len(present):
            entries[same.popleft()] = None
        same.append(len(entries))
        entries.append(entry)
    return [entry for entry in entries if entry is not None]


def _depth(path: str) -> int:
    """Return the number of slashes in the cleaned path, by which the library sorts mounts."""
    return posixpath.normpath(path).replace("//", "/").count("/")


def _intel_rdt(rdt: IntelRdt) -> Config:
    return _omit_empty(
        closID=rdt.clos_id,
        schemata=list(rdt.schemata or ()),
        l3CacheSchema=rdt.l3_cache_schema,
        memBwSchema=rdt.mem_bw_schema,
        enableMonitoring=rdt.enable_monitoring or None,
    )


def _omit_empty(**fields: Any) -> Config:
    """Return the fields that are not empty, like Go's `omitempty`."""
    return {name: value for name, value in fields.items() if value not in (None, "", [])}
