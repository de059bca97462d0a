"""Prints the stored events as it reads them. It holds one page of each node at a time."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from gpustat_client import AsyncClient, Client, Event, GpuStatsError, Tls
from gpustat_svc.cli.events.printing import compact_json, error_fields, message_fields, print_piece
from gpustat_svc.cli.events.selection import EventSelection
from gpustat_svc.cli.output import format_error, print_notice
from gpustat_svc.cli.servers import Answer, Servers, exit_if_all_failed
from gpustat_svc.model.events import severity_of
from gpustat_svc.model.node_names import short_names
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.gpu_stats_pb2 import ListEventsRequest, ListEventsResponse

# The nodes' pages have about this many events together, unless that makes them too small.
EVENTS_IN_MEMORY = 10_000
MIN_PAGE_SIZE = 50
EVENTS_PER_WRITE = 1000


def list_events(servers: Servers, wanted: EventSelection, as_json: bool) -> None:
    """Print the events of one node or many, and then why any are missing."""
    page_size = max(MIN_PAGE_SIZE, EVENTS_IN_MEMORY // len(servers.addresses))
    request = ListEventsRequest(devices=wanted.devices, page_size=page_size)
    if wanted.since:
        request.start_time.FromDatetime(wanted.since)
    if servers.is_one:
        with servers.client() as client:
            answer = Answer(servers.addresses[0], response=_get_page(client, request))
        _list_one(_NodeListing(answer, request, wanted, servers.tls), as_json)
    else:
        answers = servers.ask_each(lambda client: _get_page(client, request))
        _list_many([_NodeListing(each, request, wanted, servers.tls) for each in answers], as_json)


class _NodeListing:
    """One node's events from a first page on. `findings` and `error` are final after those."""

    def __init__(
        self,
        first: Answer[ListEventsResponse],
        request: ListEventsRequest,
        wanted: EventSelection,
        tls: Tls | None,
    ) -> None:
        self.address, self.hostname, self.error = first.address, first.hostname, first.error
        self.findings: list[Finding] = []
        self._first_page, self._request = first.response, request
        self._wanted, self._tls = wanted, tls

    def events(self) -> Iterator[Event]:
        """Yield the wanted events, oldest first."""
        until = self._wanted.until
        for page in self._pages():
            self.findings += [each for each in page.findings if each not in self.findings]
            for event in page.events:
                if until and event.event_time.ToDatetime(until.tzinfo) >= until:
                    return
                if severity_of(event) >= self._wanted.least_severity:
                    yield event

    def _pages(self) -> Iterator[ListEventsResponse]:
        if (page := self._first_page) is None:
            return
        yield page
        request = ListEventsRequest()
        request.CopyFrom(self._request)
        try:
            with Client(self.address, tls=self._tls) as client:
                while page.next_page_token:
                    request.page_token = page.next_page_token
                    yield (page := _get_page(client, request))
        except GpuStatsError as error:
            self.error = error


def _get_page(client: Client | AsyncClient, request: ListEventsRequest) -> Any:
    """Call ListEvents once. The clients' own `events` would gather all pages in memory."""
    return client._call(lambda stub: stub.ListEvents, request)


def _list_one(node: _NodeListing, as_json: bool) -> None:
    if as_json:
        all(map(print_piece, _json_pieces(node, with_server=False)))
    else:
        _print_lines([node], {node.address: ""})
    for finding in node.findings:
        print_notice(f"Events may be missing. {finding.message}")
    if node.error:
        raise node.error


def _list_many(nodes: Sequence[_NodeListing], as_json: bool) -> None:
    if as_json:
        all(print_piece(piece) for node in nodes for piece in _json_pieces(node, with_server=True))
    else:
        names = short_names({node.address: node.hostname for node in nodes})
        _print_lines([node for node in nodes if not node.error], names)
        for node in nodes:
            name = names[node.address]
            if node.error:
                print_notice(f"The events of {name} are missing. {format_error(node.error)}")
            for finding in node.findings:
                print_notice(f"Events of {name} may be missing. {finding.message}")
    exit_if_all_failed([node.error for node in nodes])


def _print_lines(nodes: Sequence[_NodeListing], names: dict[str, str]) -> None:
    """Print the nodes' events in the order of their times."""
    from gpustat_svc.cli.render.events import EventLines  # --json never loads rich.

    lines = EventLines(max((len(names[node.address]) for node in nodes), default=0))
    named = (zip(itertools.repeat(names[node.address]), node.events()) for node in nodes)
    merged = heapq.merge(*named, key=lambda pair: pair[1].event_time.ToNanoseconds())
    is_empty = True
    while batch := list(itertools.islice(merged, EVENTS_PER_WRITE)):
        is_empty = False
        if not print_piece(lines.render(batch)):
            return
    if is_empty and not all(node.error for node in nodes):
        print_piece("There are no events in that time.\n")


def _json_pieces(node: _NodeListing, with_server: bool) -> Iterator[str]:
    """Yield one line of JSON in pieces: all pages as one response, and any error that ended it."""
    yield "{"
    comma = ""
    if with_server:
        yield f'"server":{compact_json(node.address)}'
        comma = ","
    events = (compact_json(message_fields(event)) for event in node.events())
    if first := next(events, None):
        yield f'{comma}"events":[{first}'
        while batch := list(itertools.islice(events, EVENTS_PER_WRITE)):
            yield "," + ",".join(batch)
        yield "]"
        comma = ","
    if node.findings:
        yield f'{comma}"findings":{compact_json(list(map(message_fields, node.findings)))}'
        comma = ","
    if node.error:
        yield f'{comma}"error":{compact_json(error_fields(node.error))}'
    yield "}\n"
