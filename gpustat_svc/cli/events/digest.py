"""Gathers any number of events in bounded memory, and words them as one post for a chat."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import datetime

from gpustat_svc._base.text import printable, short_list
from gpustat_svc.model.events import describe_event, severity_of
from gpustat_svc.v1.events_pb2 import Event
from gpustat_svc.v1.finding_pb2 import SEVERITY_ERROR, SEVERITY_WARNING

# Slack asks for at most 4,000 characters, and Mattermost splits a post at 16,383:
# https://api.slack.com/apis/rate-limits
# https://docs.mattermost.com/developers/integrate/webhooks/incoming
MAX_DETAIL_LENGTH = 2500
MAX_SUMMARY_LENGTH = 1100
MAX_LINE_LENGTH = 500
MAX_NAME_LENGTH = 80
MAX_CODES = 100  # For each severity.
MAX_PLACES = 20  # For each code.

_LABELS: dict[int, str] = {SEVERITY_ERROR: "Error", SEVERITY_WARNING: "Warning"}
# Mattermost expands <!channel> and <@ID> even in code, where it would also show Slack's escapes
# such as &lt; as they are. So these characters are replaced by others that look like them:
# https://docs.mattermost.com/developers/integrate/slash-commands/slack
_LOOKALIKES = str.maketrans(
    {
        "`": "'",
        "<": "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}",
        ">": "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}",
        "&": "\N{FULLWIDTH AMPERSAND}",
        "@": "\N{FULLWIDTH COMMERCIAL AT}",
    }
)
# Slack makes links of URLs and domain names, so an invisible space breaks them at these places.
_WITHIN_A_LINK = re.compile(r"(?<=:)(?=//)|(?<=\w\.)(?=[^\W\d])")
_numbers = itertools.count()


@dataclass
class _Entry:
    """The latest of the events that have the same code and place."""

    number: int  # Events are numbered in the order of their arrival.
    line: str
    remedy: str
    count: int = 1


@dataclass
class _Group:
    """The events of one severity and code. Those of too many places are only counted."""

    count: int = 0
    by_place: dict[str, _Entry] = field(default_factory=dict)


class Digest:
    """The events that wait to be posted."""

    def __init__(self) -> None:
        self._groups: dict[tuple[int, str], _Group] = {}

    @property
    def count(self) -> int:
        return sum(group.count for group in self._groups.values())

    @property
    def errors(self) -> set[tuple[str, str]]:
        """The code and the place of each error."""
        return {
            (code, place)
            for (severity, code), group in self._groups.items()
            for place in group.by_place
            if severity == SEVERITY_ERROR
        }

    def add(self, node: str, event: Event) -> None:
        place = node[:MAX_NAME_LENGTH] + (f" GPU {event.index}" if event.uuid else "")
        code = event.code[:MAX_NAME_LENGTH]
        time = datetime.fromtimestamp(event.event_time.seconds).astimezone()
        line = _as_text(f"{place} {code}: {describe_event(event)}")
        remedy = _as_text(event.remedy) if event.remedy else ""
        entry = _Entry(next(_numbers), f"{line} at {time:%b %d %H:%M:%S %Z}", remedy)
        self._add(severity_of(event), code, _Group(1, {place: entry}))

    def extend(self, later: "Digest") -> None:
        for (severity, code), group in later._groups.items():
            self._add(severity, code, group)

    def text(self) -> str:
        """Return the post: the most important events in their order, and counts of the others."""
        shown = self._choose()
        lines, remedies, counts = [], {""}, Counter[tuple[int, str]]()
        for key, entry in sorted(shown, key=lambda pair: pair[1].number):
            lines.append(_detail(key[0], entry, with_remedy=entry.remedy not in remedies))
            remedies.add(entry.remedy)
            counts[key] += entry.count
        return "\n".join(lines + self._summary(counts, {entry.number for _key, entry in shown}))

    def _add(self, severity: int, code: str, more: _Group) -> None:
        is_new = (severity, code) not in self._groups
        if is_new and sum(key[0] == severity for key in self._groups) >= MAX_CODES:
            code = "others"
        group = self._groups.setdefault((severity, code), _Group())
        group.count += more.count
        for place, entry in more.by_place.items():
            if known := group.by_place.get(place):
                group.by_place[place] = replace(entry, count=known.count + entry.count)
            elif len(group.by_place) < MAX_PLACES:
                group.by_place[place] = entry

    def _choose(self) -> list[tuple[tuple[int, str], _Entry]]:
        """Return the entries that fit: errors first, and among those one of each code first."""
        ranked = sorted(
            (-key[0], turn, entry.number, key, entry)
            for key, group in self._groups.items()
            for turn, entry in enumerate(group.by_place.values())
        )
        shown, remedies, length = [], {""}, 0
        for *_rank, key, entry in ranked:
            length += len(_detail(key[0], entry, with_remedy=entry.remedy not in remedies)) + 1
            if length > MAX_DETAIL_LENGTH:
                break
            shown.append((key, entry))
            remedies.add(entry.remedy)
        return shown

    def _summary(self, shown_counts: Counter[tuple[int, str]], shown: set[int]) -> list[str]:
        """Return a line for each code that has more events than are shown, errors first."""
        lines: list[str] = []
        unnamed = Counter[int]()
        for key, group in sorted(self._groups.items(), key=lambda pair: -pair[0][0]):
            if not (count := group.count - shown_counts[key]):
                continue
            left = {p: entry for p, entry in group.by_place.items() if entry.number not in shown}
            has_more_places = count > sum(entry.count for entry in left.values())
            where = f" on {short_list(left)}" if left else ""
            others = ", and elsewhere" if left and has_more_places else ""
            line = f"{_label(key[0])} {count:,} more of {_as_text(key[1] + where)}{others}"
            if sum(map(len, lines)) + len(lines) + len(line) <= MAX_SUMMARY_LENGTH:
                lines.append(line)
            else:
                unnamed[key[0]] += count
        return lines + [
            f"{_label(severity)} {count:,} more, which `gpustat-svc events` lists."
            for severity, count in unnamed.items()
        ]


def _detail(severity: int, entry: _Entry, with_remedy: bool) -> str:
    repeats = f", the last of {entry.count:,}" if entry.count > 1 else ""
    remedy = f"\nRemedy: {entry.remedy}" if with_remedy else ""
    return f"{_label(severity)} {entry.line}{repeats}{remedy}"


def _label(severity: int) -> str:
    return f"{_LABELS.get(severity, 'Info')}:"


def _as_text(words: str) -> str:
    """Return words as inline code, in which neither program finds markup, links or mentions."""
    words = _WITHIN_A_LINK.sub("\N{ZERO WIDTH SPACE}", printable(words).translate(_LOOKALIKES))
    cut = words if len(words) <= MAX_LINE_LENGTH else words[:MAX_LINE_LENGTH] + "..."
    return f"`{cut.strip()}`"
