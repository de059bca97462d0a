"""Describes each part of the public API as a set of lines, one for each fact that programs rely on.

A compatible change only adds lines. Any other change removes or rewrites one.
"""

import dataclasses
import inspect
import re

import click
from prometheus_client.parser import text_string_to_metric_families


def client_surface(package):
    """Return the exported names of a package, with their attributes and signatures."""
    lines = set()
    for name in package.__all__:
        exported = getattr(package, name)
        lines.add(name)
        if not inspect.isclass(exported):
            lines |= _signature(name, exported) if callable(exported) else set()
            continue
        bases = (base for base in exported.__mro__[1:-1] if issubclass(base, BaseException))
        lines |= {f"{name} is a {base.__name__}" for base in bases}
        if dataclasses.is_dataclass(exported):
            lines |= {f"{name}.{field.name}" for field in dataclasses.fields(exported)}
        for attribute, member in inspect.getmembers(exported, inspect.isfunction):
            if not attribute.startswith("_") or attribute in _SPECIAL_METHODS:
                lines |= _signature(f"{name}.{attribute}", member)
    return lines


def options_surface(group):
    """Return the commands of a click group, with their options, variables and defaults."""
    lines = set()
    for name, command in {"gpustat-svc": group, **group.commands}.items():
        required = [parameter.opts[0] for parameter in command.params if parameter.required]
        lines.add(f"{name} requires {required}")
        for parameter in command.params:
            info = parameter.to_info_dict()
            facts = [f"choice {choice}" for choice in info["type"].get("choices", ())]
            facts.append("is a flag" if info.get("is_flag") else "takes a value")
            if info["multiple"] or info["nargs"] == -1:
                facts.append("repeats")
            if info["envvar"]:
                facts.append(f"variable {info['envvar']}")
            if info["default"] and isinstance(parameter, click.Option):
                facts.append(f"default {info['default']}")
                if info["multiple"] and len(info["default"]) == 1:  # It may have been single once.
                    facts.append(f"default {info['default'][0]}")
            lines |= {f"{name} {flag} {fact}" for flag in parameter.opts for fact in facts}
    return lines


def metrics_surface(text):
    """Return the metric names of a scrape, with their types and labels."""
    lines = {f"{name} is a {kind}" for name, kind in re.findall(r"# TYPE (\w+) (\w+)", text)}
    # The parser would add _total to the name of a counter, so everything is read as a gauge.
    for family in text_string_to_metric_families(text.replace(" counter\n", " gauge\n")):
        lines |= {f"{s.name} label {label}" for s in family.samples for label in s.labels}
    return lines


def key_paths(value, prefix=""):
    """Yield the dotted path and value of each leaf of parsed JSON or YAML."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        yield from key_paths(value[0], f"{prefix}[]")
    elif isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from key_paths(inner, f"{prefix}.{key}".lstrip("."))
    else:
        yield prefix, value


_SPECIAL_METHODS = ("__init__", "__enter__", "__exit__", "__aenter__", "__aexit__")


def _signature(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    inner = inspect.unwrap(function)
    kind = (
        "async"
        if inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner)
        else "sync"
    )
    lines = {
        f"{name} is {kind}",
        f"{name} requires {[p.name for p in named if p.default is p.empty]}",
    }
    for position, parameter in enumerate(named):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        lines.add(f"{name}({parameter.name}{default})")
        if parameter.kind is not parameter.KEYWORD_ONLY:
            lines.add(f"{name}({parameter.name}) is at position {position}")
    return lines
