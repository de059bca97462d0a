"""Lists a device's leases as tenants, within a limit on the size of a snapshot."""

from collections.abc import Iterable, Iterator

from gpustat_svc.v1.snapshot_pb2 import Tenant

# The leases of all devices together get this much of the 4 MiB that gRPC's clients accept.
MAX_LISTED_LEASE_BYTES = 2 << 20
# This is the room that an entry takes beyond its own fields.
_FRAMING_BYTES = 4


def within(leases: Iterable[Tenant], max_bytes: int) -> Iterator[Tenant]:
    """Yield the leases that fit in this many bytes, and then tenants that sum up the rest."""
    # A lease costs the greater of its size and its use. Those that overrun are summed apart, so
    # that the same rule gives the right cost for the sums.
    sums: dict[bool, Tenant] = {}
    for lease in leases:
        if (size := lease.ByteSize() + _FRAMING_BYTES) <= max_bytes:
            max_bytes -= size
            yield lease
            continue
        total = sums.setdefault(lease.used_bytes > lease.leased_bytes, Tenant())
        total.omitted_lease_count += 1
        total.whole_device |= lease.whole_device
        total.leased_bytes += lease.leased_bytes
        if lease.HasField("used_bytes"):
            total.used_bytes += lease.used_bytes
    for total in sums.values():
        total.lease_holder = f"{total.omitted_lease_count:,} more"
        yield total
