"""Why a container cannot use its GPU. Each check is a plain function of a `CheckContext`."""

from collections.abc import Iterator

from gpustat_svc.cdi.checks import gvisor, library, paths
from gpustat_svc.cdi.checks.context import CheckContext
from gpustat_svc.v1.finding_pb2 import Finding


def of_container(context: CheckContext) -> Iterator[Finding]:
    """The checks that need one container's whole contents."""
    yield from library.check(context)
    yield from paths.check_uvm(context)


def of_parts(context: CheckContext) -> Iterator[Finding]:
    """The checks that judge each node, mount or hook alone, so a whole spec can be one context."""
    yield from library.check_version(context)
    yield from paths.check_mounts(context)
    yield from paths.check_hooks(context)
    yield from paths.check_nodes(context)
    yield from paths.check_seen(context)
    if context.runtime.gvisor:
        yield from gvisor.check(context)
