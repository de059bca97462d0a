"""The life of a lease after its grant: it is held, taken over, lingers, and is released."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Sequence

from google.protobuf.timestamp_pb2 import Timestamp

from gpustat_svc._base.errors import Code, ServiceError
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.leases.holder_use import Breach, HolderUse
from gpustat_svc.agent.leases.lease_request import LeaseRequest, LeaseState
from gpustat_svc.agent.leases.ledger import Ledger
from gpustat_svc.agent.leases.news import DeviceNews, review_holders
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.gpu_stats_pb2 import HoldLeaseResponse

MAX_REMEMBERED_ENDS = 10_000


class GrantedLeases:
    """The leases that are charged to the accounts. It also tells their holders the news.

    `request_samples` is as for `Leases`, and `on_release` is called with each lease that ends.
    """

    def __init__(
        self,
        clock: Clock,
        request_samples: Callable[..., None],
        on_release: Callable[[LeaseRequest], None],
    ) -> None:
        self.by_id: dict[str, LeaseRequest] = {}  # This is in the order of the grants.
        self.lingering_count = 0
        self._clock = clock
        self._request_samples = request_samples
        self._on_release = on_release
        # The IDs of the latest leases that have stopped lingering, and so cannot be reclaimed.
        self._ended: OrderedDict[str, None] = OrderedDict()
        self._news = DeviceNews()

    def add(self, request: LeaseRequest, uuids: Sequence[str], ledger: Ledger) -> None:
        """Make a request a held lease on these devices."""
        request.uuids, request.granted_at = tuple(uuids), self._clock.monotonic()
        request.gpu_uuids = tuple(ledger.by_uuid[uuid].gpu.uuid for uuid in uuids)
        request.uses, request.earlier_xids = list(map(HolderUse, uuids)), self._news.xids_on(uuids)
        request.enter(LeaseState.HELD, request.granted_at)
        request.reservation.start_time = start_time = self._timestamp()
        for use in request.uses:
            use.begin(request.reservation, ledger.by_uuid[use.uuid], start_time.seconds)
        self.by_id[request.id] = request
        self.send_grant(request)

    def has_ended(self, lease_id: str) -> bool:
        return lease_id in self._ended

    def take_over(self, earlier: LeaseRequest, reclaim: LeaseRequest) -> None:
        """Give a request to a new call, even if its last call is not known to be broken."""
        message = "Another call has reclaimed this lease."
        earlier.responses.end(ServiceError(Code.LEASE_TAKEN_OVER, message))
        earlier.is_last_call = bool(earlier.linger) and reclaim.only_if_held and not reclaim.linger
        earlier.responses, earlier.linger = reclaim.responses, reclaim.linger
        earlier.awaits_owner = reclaim.awaits_owner
        earlier.take_owner(reclaim.reservation)
        if earlier.state is LeaseState.LINGERING:
            self.lingering_count -= 1
            self._request_samples(earlier.gpu_uuids)
        if earlier.uuids:
            earlier.enter(LeaseState.HELD, self._clock.monotonic())
            self.send_grant(earlier)

    def end_call(self, request: LeaseRequest) -> None:
        """Let a held lease linger, or release it."""
        if request.linger:
            self._linger(request)
        else:
            self.release(request, for_good=request.is_last_call)

    def release(self, request: LeaseRequest, *, for_good: bool = False) -> None:
        request.enter(LeaseState.RELEASED, self._clock.monotonic())
        self._on_release(request)
        if for_good:
            self._ended[request.id] = None
            if len(self._ended) > MAX_REMEMBERED_ENDS:
                self._ended.popitem(last=False)

    def send_grant(self, request: LeaseRequest) -> None:
        if request.state is LeaseState.HELD:
            request.responses.put(HoldLeaseResponse(granted=self._news.grant_of(request)))

    def update_news(self, ledger: Ledger, outage: Finding) -> list[Breach]:
        """Tell the holders what has changed on their devices, and return the new breaches."""
        breaches = review_holders(self.by_id.values(), ledger, self._timestamp().seconds)
        before, self._news = self._news, DeviceNews.of(ledger, outage, breaches)
        if self._news != before:
            for request in self.by_id.values():
                self.send_grant(request)
        return [breach for breach in breaches if breach.is_new]

    def _linger(self, request: LeaseRequest) -> None:
        def run_out() -> None:
            self.lingering_count -= 1
            self.release(request, for_good=True)

        self.lingering_count += 1
        request.enter(LeaseState.LINGERING, self._clock.monotonic())
        request.linger_timer = asyncio.get_running_loop().call_later(request.linger, run_out)
        request.reservation.linger_end_time = self._timestamp(request.linger)
        self._request_samples(request.gpu_uuids)

    def _timestamp(self, from_now: float = 0) -> Timestamp:
        timestamp = Timestamp()
        timestamp.FromNanoseconds(self._clock.time_ns() + round(from_now * 1e9))
        return timestamp
