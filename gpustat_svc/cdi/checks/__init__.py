"""Why a container cannot use its GPU. Each check is a plain function of a `CheckContext`."""

from collections.abc import Iterator

from gpustat_svc.cdi.checks import gvisor, library, paths
from gpustat_svc.cdi.checks.context import CheckContext
from gpustat_svc.v1.finding_pb2 import Finding


def of_container(case: CheckContext) -> Iterator[Finding]:
    """The checks that need one container's whole contents."""
    yield from library.check(case)
    yield from paths.check_uvm(case)


def of_parts(case: CheckContext) -> Iterator[Finding]:
    """The checks that judge each node, mount or hook alone, so a whole spec can be one case."""
    yield from library.check_version(case)
    yield from paths.check_mounts(case)
    yield from paths.check_hooks(case)
    yield from paths.check_nodes(case)
    yield from paths.check_seen(case)
    if case.runtime.gvisor:
        yield from gvisor.check(case)
