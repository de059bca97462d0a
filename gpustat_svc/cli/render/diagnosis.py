"""Renders the reports of `doctor` and `inject`."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from gpustat_svc._base.errors import Code
from gpustat_svc.cli.render import cells
from gpustat_svc.cli.render.cells import text
from gpustat_svc.cli.render.config import cdi_rows, filtering_rows, health_rows, sharing_rows
from gpustat_svc.model.findings import all_findings
from gpustat_svc.v1.config_pb2 import InjectedPath
from gpustat_svc.v1.finding_pb2 import SEVERITY_ERROR, SEVERITY_WARNING, Finding
from gpustat_svc.v1.gpu_stats_pb2 import GetConfigResponse, PreviewInjectionResponse
from gpustat_svc.v1.snapshot_pb2 import Gpu


def doctor_view(config: GetConfigResponse, driver_version: str, gpus: Sequence[Gpu]) -> Group:
    """Return a section for each subject, with its state and its findings, and then a summary."""
    state = "cannot be read" if config.server.findings else f"works, driver {driver_version}"
    health = [*_node_rows(config.health.findings), *_gpu_rows(gpus), *health_rows(config.health)]
    parts = []
    for title, rows, findings in (
        ("Driver", [("NVML", state)], config.server.findings),
        ("Health", health, config.health.findings),
        ("Visibility", filtering_rows(config.gpu_filtering), config.gpu_filtering.findings),
        ("CDI", cdi_rows(config.cdi), config.cdi.findings),
        ("Time-slicing", sharing_rows(config.time_slicing), config.time_slicing.findings),
    ):
        parts += _section(title, cells.key_value_table(rows), *_findings(findings))
    return Group(*parts, _summary(all_findings(config)))


def injection_view(response: PreviewInjectionResponse) -> Group:
    """Return what the CDI devices add to a container, then the findings and a summary."""
    added = response.injection
    lists = {
        "Device nodes": map(_format_path, added.device_nodes),
        "Mounts": map(_format_path, added.mounts),
        "Environment": added.env,
        "Hooks": (f"{h.stage}: {shlex.join([h.path, *h.args[1:]])}" for h in added.hooks),
        "Runtime flags": response.runtime_flags,
    }
    parts = [part for title, lines in lists.items() for part in _section(title, *map(text, lines))]
    # The first finding follows the title directly, without its blank line.
    findings = _section("Findings", *list(_findings(response.findings))[1:])
    return Group(*parts, *findings, _summary(response.findings))


def _node_rows(findings: Iterable[Finding]) -> Iterator[tuple[str, str]]:
    """Yield a row with the faults of the node, if it has any."""
    if codes := [f.code for f in findings if f.subject == "node" and f.severity == SEVERITY_ERROR]:
        yield "Node", f"faulty ({', '.join(codes)})"


def _gpu_rows(gpus: Iterable[Gpu]) -> Iterator[tuple[str, str]]:
    for gpu in gpus:
        codes = ", ".join(condition.code for condition in gpu.health.conditions)
        yield f"GPU {gpu.index}", cells.health(gpu).plain + (codes and f" ({codes})")


def _section(title: str, *parts: RenderableType) -> list[RenderableType]:
    """Return a title with the parts indented under it, or nothing if there are no parts."""
    return [text(title, "bold"), Padding.indent(Group(*parts), 2), Text()] if parts else []


def _findings(findings: Iterable[Finding]) -> Iterator[RenderableType]:
    """Yield a blank line, the label, and the indented message and fix of each finding."""
    for finding in findings:
        yield Text()
        yield cells.finding_label(finding)
        fix = Text.assemble(text("Fix: ", "bold"), text(finding.fix))
        yield Padding.indent(Group(text(finding.message), fix), 2)


def _format_path(path: InjectedPath) -> str:
    same = path.host_path == path.container_path
    return path.container_path if same else f"{path.container_path} from {path.host_path}"


def _summary(findings: Sequence[Finding]) -> Text:
    """Return the report's last line, such as "1 error, 2 warnings."."""
    counts = Counter(finding.severity for finding in findings)
    nouns = (("error", counts[SEVERITY_ERROR]), ("warning", counts[SEVERITY_WARNING]))
    found = ", ".join(f"{count} {noun}{'s' if count > 1 else ''}" for noun, count in nouns if count)
    skipped = any(finding.code == Code.NOT_CHECKED for finding in findings)
    ending = ", but not all was checked." if skipped else "."
    style = "bold red" if counts[SEVERITY_ERROR] else "yellow" if found else "green"
    return text((found or "No errors or warnings") + ending, style)
