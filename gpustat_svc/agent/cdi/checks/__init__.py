"""Finds out why a container cannot use its GPU. The checks yield findings, and do no I/O."""

from collections.abc import Iterator

from gpustat_svc.agent.cdi.checks import gvisor, library, paths
from gpustat_svc.agent.cdi.checks.context import CheckContext
from gpustat_svc.v1.finding_pb2 import Finding


def check_container(context: CheckContext) -> Iterator[Finding]:
    """Run the checks that need the whole contents of exactly one container."""
    yield from library.check_loadable(context)
    yield from library.check_companions(context)
    yield from paths.check_uvm(context)
    yield from paths.check_optional_nodes(context)


def check_entries(context: CheckContext) -> Iterator[Finding]:
    """Run the checks of single nodes, mounts and hooks, which can cover a whole spec at once."""
    yield from library.check_version(context)
    yield from paths.check_mounts(context)
    yield from paths.check_hooks(context)
    yield from paths.check_nodes(context)
    yield from paths.check_unseen(context)
    if context.runtime.gvisor:
        yield from gvisor.check(context)
