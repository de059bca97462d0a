"""The reports of `doctor` and `inject`: facts by subject, with a fix under each finding."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from gpustat_svc.cli.render import cells
from gpustat_svc.cli.render.cells import text
from gpustat_svc.cli.render.config import cdi_rows, filtering_rows, key_value_table, sharing_rows
from gpustat_svc.errors import Code
from gpustat_svc.findings import all_findings
from gpustat_svc.v1.config_pb2 import InjectedPath
from gpustat_svc.v1.finding_pb2 import SEVERITY_ERROR, SEVERITY_WARNING, Finding
from gpustat_svc.v1.gpu_stats_pb2 import GetConfigResponse, PreviewInjectionResponse


def doctor_view(config: GetConfigResponse, driver_version: str) -> Group:
    server, filtering, cdi = config.server, config.gpu_filtering, config.cdi
    sharing = config.time_slicing
    state = "cannot be read" if server.findings else f"works, driver {driver_version}"
    return Group(
        *_section("Driver", key_value_table([("NVML", state)]), *_findings(server.findings)),
        *_section(
            "Visibility", key_value_table(filtering_rows(filtering)), *_findings(filtering.findings)
        ),
        *_section("CDI", key_value_table(cdi_rows(cdi)), *_findings(cdi.findings)),
        *_section(
            "Time-slicing", key_value_table(sharing_rows(sharing)), *_findings(sharing.findings)
        ),
        _summary(all_findings(config)),
    )


def injection_view(response: PreviewInjectionResponse) -> Group:
    added = response.injection
    lists = {
        "Device nodes": map(_format_path, added.device_nodes),
        "Mounts": map(_format_path, added.mounts),
        "Environment": added.env,
        "Hooks": (f"{h.stage}: {shlex.join([h.path, *h.args[1:]])}" for h in added.hooks),
        "Runtime flags": response.runtime_flags,
    }
    parts = [part for title, lines in lists.items() for part in _section(title, *map(text, lines))]
    findings = _section("Findings", *list(_findings(response.findings))[1:])
    return Group(*parts, *findings, _summary(response.findings))


def _section(title: str, *parts: RenderableType) -> list[RenderableType]:
    return [text(title, "bold"), Padding.indent(Group(*parts), 2), Text()] if parts else []


def _findings(findings: Iterable[Finding]) -> Iterator[RenderableType]:
    for finding in findings:
        yield Text()
        yield cells.finding_label(finding)
        fix = Text.assemble(text("Fix: ", "bold"), text(finding.fix))
        yield Padding.indent(Group(text(finding.message), fix), 2)


def _format_path(path: InjectedPath) -> str:
    same = path.host_path == path.container_path
    return path.container_path if same else f"{path.container_path} from {path.host_path}"


def _summary(findings: Sequence[Finding]) -> Text:
    counts = Counter(finding.severity for finding in findings)
    named = (("error", counts[SEVERITY_ERROR]), ("warning", counts[SEVERITY_WARNING]))
    found = ", ".join(f"{count} {word}{'s' * (count > 1)}" for word, count in named if count)
    unchecked = any(finding.code == Code.NOT_CHECKED for finding in findings)
    line = (found or "No errors or warnings") + (", but not all was checked." if unchecked else ".")
    return text(line, "bold red" if counts[SEVERITY_ERROR] else "yellow" if found else "green")
