"""Finds the device plugin's config in what people keep it in: a ConfigMap, Helm values, or bare."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from gpustat_svc.errors import InputError
from gpustat_svc.formats.go_yaml import YamlNode, as_text, load_all
from gpustat_svc.sharing.replicas import plugin_config
from gpustat_svc.sharing.replicas.plugin_config import PluginConfig
from gpustat_svc.text import quoted, short_list

_BARE_KEYS = {"version", "flags", "sharing", plugin_config.GKE_KEY.lower()}


@dataclass
class _Shelf:
    """Named configs, of which one is in force."""

    configs: dict[str, YamlNode]
    default: str = ""
    mig_strategy: YamlNode | None = (
        None  # Helm passes it in the environment, which beats the config.
    )


def find_config(data: bytes, key: str) -> PluginConfig:
    """`key` chooses among named configs, and may be empty. Raises InputError."""
    documents = list(objects_in(data))
    found = [kept for document in documents if (kept := _recognised(document))]
    if not found:
        raise InputError(_why_none(documents))
    if len(found) > 1:
        found = [kept for kept in found if _may_be_meant(kept, key)] or found
    if len(found) > 1:
        raise InputError(f"{len(found)} of its documents could hold the config; keep only one")
    (kept,) = found
    return _from_shelf(kept, key) if isinstance(kept, _Shelf) else plugin_config.parse(kept)


def choose(names: Collection[str], key: str, default: str = "") -> str:
    """As the plugin's config manager does. Raises InputError."""
    listed = short_list(map(quoted, names)) or "none"
    if wanted := key or default:
        if wanted not in names:
            raise InputError(f"it has no config named {quoted(wanted)} (it has {listed})")
        return wanted
    if "default" not in names and len(names) != 1:
        raise InputError(
            f"it has {len(names)} configs ({listed}); name one with --device-plugin-config-key"
        )
    return "default" if "default" in names else next(iter(names))


def dig(node: YamlNode | None, *path: str) -> YamlNode | None:
    """The value under these keys, unless it is null or empty."""
    for key in path:
        node = node.value.get(key) if node and isinstance(node.value, dict) else None
    return node if node and node.value not in (None, "", {}) else None


def objects_in(data: bytes) -> Iterator[YamlNode]:
    """Its documents, and the items of a List, in which `kubectl get -o yaml` wraps objects."""
    for document in load_all(data):
        items = dig(document, "items")
        yield from items.value if items and isinstance(items.value, list) else [document]


def _recognised(document: YamlNode) -> _Shelf | YamlNode | None:
    if not isinstance(document.value, dict):
        return None
    if kind := dig(document, "kind"):
        return _shelf(dig(document, "data")) if kind.value == "ConfigMap" else None
    if configs := dig(document, "config", "map"):  # The plugin's own chart.
        return _shelf(configs, dig(document, "config", "default"), dig(document, "migStrategy"))
    operator = dig(document, "devicePlugin", "config")
    if configs := dig(operator, "data"):
        return _shelf(configs, dig(operator, "default"), dig(document, "mig", "strategy"))
    return document if _BARE_KEYS & {key.lower() for key in document.value} else None


def _why_none(documents: list[YamlNode]) -> str:
    if not documents:
        return "the file is empty"
    for document in documents:
        if name := dig(document, "config", "name") or dig(
            document, "devicePlugin", "config", "name"
        ):
            return f"line {name.line}: these Helm values only name a ConfigMap; give that"
    kinds = [quoted(str(kind.value)) for document in documents if (kind := dig(document, "kind"))]
    if kinds:
        return f"it has no ConfigMap with `data`, only the kinds {short_list(kinds)}"
    return "it is no device plugin config, and no ConfigMap or Helm values with one"


def _shelf(
    configs: YamlNode | None, default: YamlNode | None = None, mig_strategy: YamlNode | None = None
) -> _Shelf | None:
    if not configs or not isinstance(configs.value, dict):
        return None
    name = default.value if default else ""
    return _Shelf(configs.value, as_text(name) if isinstance(name, str | int) else "", mig_strategy)


def _may_be_meant(kept: _Shelf | YamlNode, key: str) -> bool:
    """A file of manifests may have other programs' ConfigMaps."""
    if not isinstance(kept, _Shelf):
        return True
    texts = (node.value for node in kept.configs.values() if isinstance(node.value, str))
    return key in kept.configs if key else any("sharing" in t or "migStrategy" in t for t in texts)


def _from_shelf(shelf: _Shelf, key: str) -> PluginConfig:
    name = choose(shelf.configs, key, shelf.default)
    text, line = shelf.configs[name]
    if not isinstance(text, str):
        raise InputError(f"line {line}: {quoted(name)} must hold text; put |- after its colon")
    try:
        # Padded, so that a block's lines are numbered as in the file.
        documents = load_all(("\n" * line + text).encode())
        config = plugin_config.parse(documents[0]) if documents else PluginConfig()
    except InputError as error:
        raise InputError(f"in {quoted(name)}, {error}") from None
    if len(documents) > 1:
        config.ignored.append(f"line {documents[1].line}: it reads nothing after a ---")
    elif not documents:
        config.ignored.append(f"line {line}: {quoted(name)} is empty, so nothing is shared")
    if shelf.mig_strategy:
        config.mig_strategy = plugin_config.mig_strategy(shelf.mig_strategy)
    return config
