"""Finds the device plugin's config, whether it is bare, in a ConfigMap or in Helm values."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from gpustat_svc._base.errors import InputError
from gpustat_svc._base.text import quoted, short_list
from gpustat_svc.agent.hostfiles.documents import decode_document
from gpustat_svc.agent.hostfiles.formats.go_yaml import load_all
from gpustat_svc.agent.hostfiles.formats.keys import match_key
from gpustat_svc.agent.hostfiles.formats.yaml_node import YamlNode
from gpustat_svc.agent.tenants.replicas import plugin_config
from gpustat_svc.agent.tenants.replicas.plugin_config import PluginConfig

_BARE_CONFIG_KEYS = ("version", "flags", "sharing", plugin_config.GKE_KEY)
# Each entry has the paths of the configs, the default config's name and the MIG strategy. The first
# is for the values of the device plugin's chart, and the second for those of the GPU Operator's.
_HELM_PATHS = (
    ("config.map", "config.default", "migStrategy"),
    ("devicePlugin.config.data", "devicePlugin.config.default", "mig.strategy"),
)
# Argo CD, k3s and Flux's ConfigMaps hold Helm values as text under these keys.
_TEXT_KEYS = ("values", "valuesContent", "values.yaml")


class _NamedConfigs(NamedTuple):
    """The configs in a ConfigMap or in Helm values, of which the plugin uses one."""

    configs: dict[str, YamlNode]
    default: YamlNode | None = None
    # Helm passes the MIG strategy in an environment variable, which overrides the config's.
    mig_strategy: YamlNode | None = None


def find_config(data: bytes, key: str) -> PluginConfig:
    """Return the config in a file. `key`, if not empty, chooses one by name. Raises InputError."""
    documents = list(load_objects(decode_document(data)))
    candidates = [found for document in documents if (found := _configs_in(document))]
    if not any(_may_be_for_plugin(found, key) for found in candidates):
        candidates = [found for d in documents for found in _wrapped_values(d)] or candidates
    if not candidates:
        raise InputError(_explain_no_config(documents))
    candidates = [found for found in candidates if _may_be_for_plugin(found, key)] or candidates
    if len(candidates) > 1:
        raise InputError(f"{len(candidates)} of its documents could hold the config; keep only one")
    (found,) = candidates
    return plugin_config.parse(found) if isinstance(found, YamlNode) else _parse_named(found, key)


def choose(names: Collection[str], key: str, default: str = "") -> str:
    """Return the name of the config that the plugin would use. Raises InputError.

    The order is `key`, `default`, the config named "default", and then the only config, as in
    https://github.com/NVIDIA/k8s-device-plugin/tree/v0.20.0/cmd/config-manager
    """
    listed = short_list(map(quoted, names)) or "none"
    if wanted := key or default:
        if wanted not in names:
            raise InputError(f"it has no config named {quoted(wanted)} (it has {listed})")
        return wanted
    if "default" not in names and len(names) != 1:
        fix = "name one with --device-plugin-config-key"
        raise InputError(f"it has {len(names)} configs ({listed}); {fix}")
    return "default" if "default" in names else next(iter(names))


def load_objects(text: str) -> Iterator[YamlNode]:
    """Yield each document, or each item if it is a List such as `kubectl get -o yaml` prints."""
    for document in load_all(text):
        items = document.find("items")
        yield from items.value if items and isinstance(items.value, list) else [document]


def _configs_in(document: YamlNode) -> _NamedConfigs | YamlNode | None:
    """Return a document's named configs, or the document if it is a bare config, or else None."""
    if not isinstance(document.value, dict):
        return None
    if kind := document.find("kind"):
        return _named_configs(document.find("data")) if kind.value == "ConfigMap" else None
    is_bare = any(match_key(key, _BARE_CONFIG_KEYS) for key in document.value)
    return _helm_values(document) or (document if is_bare else None)


def _helm_values(node: YamlNode) -> _NamedConfigs | None:
    for paths in _HELM_PATHS:
        configs, default, mig_strategy = (node.find(*path.split(".")) for path in paths)
        if configs:
            return _named_configs(configs, default, mig_strategy)
    return None


def _wrapped_values(node: YamlNode, may_hold_text: bool = True) -> Iterator[_NamedConfigs]:
    """Yield the Helm values at any depth, as in a HelmRelease, an Application or a parent chart."""
    if isinstance(node.value, list):
        for item in node.value:
            yield from _wrapped_values(item, may_hold_text)
    elif isinstance(node.value, dict):
        if found := _helm_values(node):
            yield found
            return
        for key, child in node.value.items():
            if may_hold_text and key in _TEXT_KEYS and isinstance(child.value, str):
                for document in load_all("\n" * child.line + child.value):
                    yield from _wrapped_values(document, may_hold_text=False)
            else:
                yield from _wrapped_values(child, may_hold_text)


def _named_configs(configs: YamlNode | None, *settings: YamlNode | None) -> _NamedConfigs | None:
    if configs and isinstance(configs.value, dict):
        return _NamedConfigs(configs.value, *settings)
    return None


def _explain_no_config(documents: list[YamlNode]) -> str:
    if not documents:
        return "the file is empty"
    for document in documents:
        name = document.find("config", "name") or document.find("devicePlugin", "config", "name")
        if name:
            return f"line {name.line}: these Helm values only name a ConfigMap; give that instead"
    kinds = [quoted(str(kind.value)) for document in documents if (kind := document.find("kind"))]
    if kinds:
        return f"it has no ConfigMap with `data`, only the kinds {short_list(kinds)}"
    return "it holds no device plugin config, whether bare, in a ConfigMap or in Helm values"


def _may_be_for_plugin(found: _NamedConfigs | YamlNode, key: str) -> bool:
    """Return False for what looks like another program's ConfigMap in a file of manifests."""
    if isinstance(found, YamlNode):
        return True
    texts = (
        node.value
        for name, node in found.configs.items()
        if isinstance(node.value, str) and name not in _TEXT_KEYS
    )
    return key in found.configs if key else any("sharing" in t or "migStrategy" in t for t in texts)


def _parse_named(named: _NamedConfigs, key: str) -> PluginConfig:
    """Return the one of several named configs that the plugin would use."""
    default = ""
    if named.default and isinstance(named.default.value, str | int):
        default = named.default.as_text("default")
    name = choose(named.configs, key, default)
    text, line = named.configs[name]
    if not isinstance(text, str):
        raise InputError(f"line {line}: {quoted(name)} must hold text; put |- after its colon")
    try:
        # The blank lines make the line numbers in messages those of the enclosing file.
        documents = load_all("\n" * line + text)
        config = plugin_config.parse(documents[0]) if documents else PluginConfig()
    except InputError as error:
        raise InputError(f"in {quoted(name)}, {error}") from None
    if len(documents) > 1:
        config.ignored.append(f"line {documents[1].line}: it reads nothing after a ---")
    elif not documents:
        config.ignored.append(f"line {line}: {quoted(name)} is empty, so nothing is shared")
    if named.mig_strategy:
        config.mig_strategy = plugin_config.parse_mig_strategy(named.mig_strategy)
    return config
