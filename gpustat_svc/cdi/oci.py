"""An OCI config.json, read as a Go runtime reads it and otherwise left as it is."""

import json
import math
from typing import Any

from gpustat_svc.cdi.spec import DeviceNode, Edits, Mount, SpecHook
from gpustat_svc.cdi.validation import HOOK_STAGES
from gpustat_svc.errors import InputError
from gpustat_svc.formats.limits import MAX_OCI_VALUES, MAX_DEPTH, TOO_DEEP
from gpustat_svc.text import quoted

Config = dict[str, Any]

REQUEST_PREFIX = "cdi.k8s.io/"

# The parts that are read or changed, with their keys as the specification spells them.
_HOOK = {"path": str, "args": [str], "env": [str]}
_SHAPE = {
    "ociVersion": str,
    "process": {"env": [str], "user": {"uid": int, "gid": int, "additionalGids": [int]}},
    "mounts": [{"destination": str, "source": str, "type": str, "options": [str]}],
    "hooks": {stage: [_HOOK] for stage in HOOK_STAGES},
    "annotations": dict,
    "linux": {
        "devices": [{"path": str, "type": str, "major": int, "minor": int}],
        "resources": {"devices": [{}]},
        "netDevices": dict,
        "intelRdt": dict,
    },
}
_TYPE_NAMES = {dict: "an object", list: "a list", str: "a string", int: "a whole number"}


def parse(text: str) -> Config:
    """Empty text is a blank config. Raises InputError."""
    if not text:
        return {"ociVersion": "1.0.2"}
    if text.startswith("\ufeff"):
        raise InputError("it starts with a byte order mark (BOM), which runtimes reject")
    try:
        config = json.loads(
            text, object_pairs_hook=_object, parse_float=_real, parse_constant=_real
        )
    except json.JSONDecodeError as error:
        cause = error.msg.lower().removesuffix(" at")
        if text.startswith(("//", "/*", "#"), error.pos):
            cause = "runtimes allow no comments in JSON"
        elif text[: error.pos].rstrip().endswith(",") and text.startswith(("}", "]"), error.pos):
            cause = "runtimes allow no trailing comma"
        raise InputError(f"line {error.lineno}, column {error.colno}: {cause}") from None
    except RecursionError:
        raise InputError(TOO_DEEP) from None
    except ValueError:
        raise InputError("a number is out of range") from None
    _check_size(config)
    conformed: Config = _conform(config, _SHAPE, "")
    return conformed


def dump(config: Config) -> str:
    return json.dumps(config, indent=2) + "\n"


def get(config: Config, *keys: str) -> Any:
    """The value at a path, or None. To Go, a null is the same as an absent key."""
    value: Any = config
    for key in keys:
        value = (value or {}).get(key)
    return value


def ensure(config: Config, *keys: str, empty: Any) -> Any:
    """The value at a path, made `empty` if there is none."""
    parent = ensure(config, *keys[:-1], empty={}) if keys[1:] else config
    if parent.get(keys[-1]) is None:
        parent[keys[-1]] = empty
    return parent[keys[-1]]


def requests(config: Config) -> list[str]:
    """The CDI devices that its annotations ask for. Runtimes trim no spaces from these."""
    names = []
    for key, value in (config.get("annotations") or {}).items():
        if key.startswith(REQUEST_PREFIX):
            if not isinstance(value, str):
                raise InputError(f"the annotation {quoted(key)} must be a string")
            names += value.split(",")
    return names


def contents(config: Config) -> Edits:
    """What the container has, in the terms that the checks use."""
    nodes = [
        DeviceNode(
            path=node.get("path") or "",
            type=node.get("type") or "",
            major=node.get("major") or 0,
            minor=node.get("minor") or 0,
        )
        for node in get(config, "linux", "devices") or ()
    ]
    mounts = [
        Mount(
            host_path=mount.get("source") or "",
            container_path=mount.get("destination") or "",
            type=mount.get("type") or "",
            options=tuple(mount.get("options") or ()),
        )
        for mount in config.get("mounts") or ()
    ]
    hooks = [
        SpecHook(hook_name=stage, path=hook.get("path") or "", args=tuple(hook.get("args") or ()))
        for stage in HOOK_STAGES
        for hook in get(config, "hooks", stage) or ()
    ]
    env = tuple(get(config, "process", "env") or ())
    return Edits(env=env, device_nodes=tuple(nodes), mounts=tuple(mounts), hooks=tuple(hooks))


def _object(pairs: list[tuple[str, Any]]) -> Config:
    result: Config = {}
    for key, value in pairs:
        # Go merges repeated objects and lists in ways that no author can have meant.
        if key in result and isinstance(value, dict | list):
            raise InputError(f"the key {quoted(key)} is given twice")
        result[key] = value
    return result


def _real(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def _check_size(config: Any) -> None:
    level, count = [config], 0
    for _ in range(MAX_DEPTH + 1):
        if (count := count + len(level)) > MAX_OCI_VALUES:
            raise InputError(f"it passes the limit of {MAX_OCI_VALUES:,} values")
        if not (level := [value for value in level if isinstance(value, dict | list)]):
            return
        level = [item for v in level for item in (v.values() if isinstance(v, dict) else v)]
    raise InputError(TOO_DEEP)


def _conform(value: Any, shape: Any, path: str) -> Any:
    """Check the types, and respell known keys: Go takes them in any case."""
    kind = shape if isinstance(shape, type) else type(shape)
    fits = type(value) is kind
    if not fits:
        raise InputError(f"{path or 'the config'} must be {_TYPE_NAMES[kind]}")
    if isinstance(shape, list):
        return [_conform(item, shape[0], f"{path}[{at}]") for at, item in enumerate(value)]
    if not isinstance(shape, dict):
        return value
    spellings = {key.lower(): key for key in shape}
    pairs = []
    for written, item in value.items():
        key = spellings.get(written.lower(), written)
        known = key in shape and item is not None
        pairs.append(
            (key, _conform(item, shape[key], f"{path}.{key}".lstrip(".")) if known else item)
        )
    return _object(pairs)
