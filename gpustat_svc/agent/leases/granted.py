"""The life of a lease after its grant: it is held, taken over, lingers, and is released."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Sequence, Set

from google.protobuf.timestamp_pb2 import Timestamp

from gpustat_svc._base.errors import Code, ServiceError
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.leases.holder_use import Breach, HolderUse
from gpustat_svc.agent.leases.lease_request import LeaseRequest, LeaseState
from gpustat_svc.agent.leases.ledger import Ledger
from gpustat_svc.agent.leases.news import DeviceNews, leased_twice, review_holders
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
        # The generations, by ID, of the latest leases that have stopped lingering for good.
        self._ended: OrderedDict[str, int] = OrderedDict()
        self._leased_twice: Set[str] = set()
        self._news = DeviceNews()

    def add(self, request: LeaseRequest, uuids: Sequence[str], ledger: Ledger) -> None:
        """Make a request a held lease on these devices."""
        request.uuids, request.granted_at = tuple(uuids), self._clock.monotonic()
        request.gpu_uuids = tuple(ledger.by_uuid[uuid].gpu.uuid for uuid in uuids)
        request.uses, request.earlier_xids = list(map(HolderUse, uuids)), self._news.xids_on(uuids)
        request.is_in_doubt = False
        request.enter(LeaseState.HELD, request.granted_at)
        request.reservation.start_time = start_time = self._timestamp()
        for use in request.uses:
            use.begin(request.reservation, ledger.by_uuid[use.uuid], start_time.seconds)
        self.by_id[request.id] = request
        self.send_grant(request)

    def admit(self, request: LeaseRequest, earlier: LeaseRequest | None) -> ServiceError | None:
        """Return the error for a reclaim that comes too late, or else settle its generation."""
        ended = self._ended.get(request.id)
        latest = earlier.generation if earlier else ended or 0
        if 0 < request.generation < latest:
            if earlier and not request.only_if_held:  # So the lease did have a holder until now.
                earlier.is_in_doubt = False
            return _taken_over()
        # Without linger, only a holder whose connection broke may undo the end of the call.
        is_ending = earlier and (earlier.state is LeaseState.RELEASED or earlier.is_last_call)
        if (ended and request.generation <= ended) or (request.take_over and is_ending):
            return ServiceError(Code.LEASE_LOST, "The lease was released, or has run out.")
        self._ended.pop(request.id, None)
        # The wall clock makes it higher than those that a server gave out before its restart.
        request.generation = request.generation or max(latest + 1, self._clock.time_ns())
        return None

    def take_over(self, earlier: LeaseRequest, reclaim: LeaseRequest) -> None:
        """Give a request to a new call, even if its last call is not known to be broken."""
        earlier.responses.end(_taken_over())
        earlier.generation, earlier.take_over = reclaim.generation, reclaim.take_over
        earlier.is_in_doubt &= reclaim.is_in_doubt
        earlier.is_last_call = bool(earlier.linger) and reclaim.only_if_held and not reclaim.linger
        earlier.responses, earlier.linger = reclaim.responses, reclaim.linger
        earlier.awaits_owner = reclaim.awaits_owner
        earlier.take_owner(reclaim)
        earlier.has_run_out = False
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
            self._ended[request.id] = request.generation
            if len(self._ended) > MAX_REMEMBERED_ENDS:
                self._ended.popitem(last=False)

    def send_grant(self, request: LeaseRequest) -> None:
        if request.state is LeaseState.HELD:
            request.responses.put(HoldLeaseResponse(granted=self._news.grant_of(request)))

    def update_news(self, ledger: Ledger, outage: Finding, twice: Set[str]) -> list[Breach]:
        """Tell the holders what has changed on their devices, and return the new breaches.

        `twice` has the UUIDs of the devices that another server has leased out too.
        """
        breaches = review_holders(self.by_id.values(), ledger, self._timestamp().seconds)
        breaches += (leased_twice(u, ledger, is_new=u not in self._leased_twice) for u in twice)
        self._leased_twice = twice
        before, self._news = self._news, DeviceNews.of(ledger, outage, breaches)
        if self._news != before:
            for request in self.by_id.values():
                self.send_grant(request)
        return [breach for breach in breaches if breach.is_new]

    def _linger(self, request: LeaseRequest) -> None:
        def run_out() -> None:
            self.lingering_count -= 1
            request.has_run_out = True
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


def _taken_over() -> ServiceError:
    return ServiceError(Code.LEASE_TAKEN_OVER, "Another call has reclaimed this lease.")
