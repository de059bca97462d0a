"""Reads an OCI config.json as a Go runtime does, and keeps the parts that it does not know."""

import json
import math
from typing import Any, cast

from gpustat_svc._base.errors import InputError
from gpustat_svc._base.text import quoted
from gpustat_svc.agent.cdi.spec import DeviceNode, Edits, Mount, SpecHook
from gpustat_svc.agent.cdi.validation import HOOK_STAGES
from gpustat_svc.agent.hostfiles.formats.keys import match_key
from gpustat_svc.agent.hostfiles.formats.limits import MAX_DEPTH, MAX_OCI_VALUES, TOO_DEEP

Config = dict[str, Any]

CDI_ANNOTATION_PREFIX = "cdi.k8s.io/"

# The schema covers only what this package reads or changes. `[x]` stands for a list of x.
_HOOK = {"path": str, "args": [str], "env": [str]}
_SCHEMA = {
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
    """Return the config in a JSON text, or a blank one if the text is empty. Raises InputError."""
    if not text:
        return {"ociVersion": "1.0.2"}
    if text.startswith("\ufeff"):
        raise InputError("it starts with a byte order mark (BOM), which runtimes reject")
    try:
        config = json.loads(
            text, object_pairs_hook=_object, parse_float=_float, parse_constant=_float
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
    return cast(Config, _validate(config, _SCHEMA, ""))


def dump(config: Config) -> str:
    return json.dumps(config, indent=2) + "\n"


def get(config: Config, *keys: str) -> Any:
    """Return the value under nested keys, or None. Go treats a null like an absent key."""
    value: Any = config
    for key in keys:
        value = (value or {}).get(key)
    return value


def ensure(config: Config, *keys: str, empty: Any) -> Any:
    """Return the value under nested keys, after setting it to `empty` if there is none."""
    parent = ensure(config, *keys[:-1], empty={}) if keys[1:] else config
    if parent.get(keys[-1]) is None:
        parent[keys[-1]] = empty
    return parent[keys[-1]]


def requested_devices(config: Config) -> list[str]:
    """Return the CDI devices that annotations ask for. Like runtimes, this trims no spaces."""
    names = []
    for key, value in (config.get("annotations") or {}).items():
        if key.startswith(CDI_ANNOTATION_PREFIX):
            if not isinstance(value, str):
                raise InputError(f"the annotation {quoted(key)} must be a string")
            names += value.split(",")
    return names


def contents(config: Config) -> Edits:
    """Return the container's variables, device nodes, mounts and hooks, for the checks."""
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
        # Go would merge a repeated object or list with the first, which is surely a mistake.
        if key in result and isinstance(value, dict | list):
            raise InputError(f"the key {quoted(key)} is given twice")
        result[key] = value
    return result


def _float(text: str) -> float:
    """Return a finite number. Python would accept NaN and Infinity, which Go refuses."""
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def _check_size(config: Any) -> None:
    """Raise InputError if the config is too deep or has too many values."""
    level, count = [config], 0
    for _ in range(MAX_DEPTH + 1):
        if (count := count + len(level)) > MAX_OCI_VALUES:
            raise InputError(f"it is over the limit of {MAX_OCI_VALUES:,} values")
        if not (level := [value for value in level if isinstance(value, dict | list)]):
            return
        level = [item for v in level for item in (v.values() if isinstance(v, dict) else v)]
    raise InputError(TOO_DEEP)


def _validate(value: Any, schema: Any, path: str) -> Any:
    """Return the value with known keys in their proper case. Raises InputError on a wrong type."""
    kind: Any = schema if isinstance(schema, type) else type(schema)
    if type(value) is not kind:
        raise InputError(f"{path or 'the config'} must be {_TYPE_NAMES[kind]}")
    if isinstance(schema, list):
        return [_validate(item, schema[0], f"{path}[{at}]") for at, item in enumerate(value)]
    if not isinstance(schema, dict):
        return value
    pairs = []
    for written, item in value.items():
        if (key := match_key(written, schema)) and item is not None:
            item = _validate(item, schema[key], f"{path}.{key}".lstrip("."))
        pairs.append((key or written, item))
    return _object(pairs)
