"""What is posted and when, in-process and on a virtual clock."""

import asyncio
import itertools
import pickle
import re
from contextlib import asynccontextmanager

import pytest
from markdown_it import MarkdownIt

from gpustat_svc.cli.events.digest import Digest
from gpustat_svc.cli.events.poster import Poster
from gpustat_svc.cli.events.webhook import PostFailure
from gpustat_svc.v1.events_pb2 import Event
from gpustat_svc.v1.finding_pb2 import SEVERITY_ERROR, SEVERITY_WARNING
from tests.sources.virtual_node import VIRTUAL_TIME


def event(code, severity=SEVERITY_WARNING, index=0, **fields):
    return Event(code=code, severity=severity, uuid="GPU-a", index=index, **fields)


def count_in(text):
    """Return the number of events for which a post accounts."""
    lines = [line for line in text.splitlines() if re.match("Error|Warning|Info", line)]
    found = [re.search(r"(?:^\w+: (?=.* more)|the last of )([\d,]+)", line) for line in lines]
    return sum(int(match[1].replace(",", "")) if match else 1 for match in found)


@pytest.mark.parametrize(
    "name",
    [
        "@channel @here @all <!channel> <@U123> <#C1> &lt;!here&gt;",
        "` **bold** ``` _x_ ~y~ :tada: # [a](b) \\",
        "a\n\n# b\r@all\u2028\x1b[2J\u202e",
        "<https://example.com|click> www.example.com ![](http://example.com/a.png)",
        "`" * 5000,
    ],
    ids=["mentions", "markup", "lines", "links", "long"],
)
def test_names_stay_text(name):
    digest = Digest()
    for number in range(30):
        digest.add(f"{name}{number}", event(name, message=name, remedy=name, index=number))
    text = digest.text()
    assert not re.search(r"[@<>&]|://|\.com", text)
    assert all(line.isprintable() for line in text.replace("\u200b", "").split("\n"))
    _open, inline, _close = MarkdownIt().parse(text)
    assert {part.type for part in inline.children} == {"text", "code_inline", "softbreak"}
    outside = " ".join(part.content for part in inline.children if part.type == "text")
    assert re.fullmatch(r"[\w :,.+-]+", outside)


def test_a_storm_is_one_bounded_post_that_counts_all_and_keeps_a_fatal_event():
    digest, sizes = Digest(), []
    for number in range(20_000):
        digest.add(f"node{number}", event(f"XID_{number % 150}0", message="x" * 300))
        if number % 100 == 0:
            digest.add(f"node{number}", event("NODE_UNREACHABLE", SEVERITY_ERROR))
        if number in (9_999, 19_999):
            sizes.append(len(pickle.dumps(digest)))
    digest.add("last", event("XID_79", SEVERITY_ERROR, message="Off the bus.", remedy="Reboot."))
    text = digest.text()
    assert re.search(r"Error: `last GPU 0 XID_79: Off the bus.` at .*\nRemedy: `Reboot.`", text)
    assert (count_in(text), len(text) < 4000) == (20_201, True)
    assert sizes[1] < 1.01 * sizes[0]


def test_the_last_state_of_a_gpu_comes_last():
    digest = Digest()
    for code in ("HEALTHY", "UNHEALTHY", "HEALTHY"):
        digest.add("node1", event(code, SEVERITY_ERROR if code == "UNHEALTHY" else 1))
    assert re.findall(r"\w*HEALTHY", digest.text()) == ["UNHEALTHY", "HEALTHY"]


@asynccontextmanager
async def posting(failures=()):
    """Yield a running poster, and the time and text of each attempt. Each takes half a second."""
    attempts, failures, now = [], list(failures), asyncio.get_running_loop().time
    began = now()

    async def post(text):
        attempts.append((now() - began, text))
        await asyncio.sleep(0.5)
        return failures.pop(0) if failures else None

    task = asyncio.create_task((poster := Poster(post)).run())
    await asyncio.sleep(0)
    yield poster, attempts
    task.cancel()
    await asyncio.wait([task])


@VIRTUAL_TIME
async def test_a_long_storm_slows_the_posts_down_but_not_a_new_error():
    async with posting() as (poster, attempts):
        for second in range(0, 600, 3):
            poster.add("node1", event("XID_13"))
            if second == 399:
                poster.add("node2", event("XID_79", SEVERITY_ERROR))
            await asyncio.sleep(3)
    assert len(attempts) < 20
    assert sum(count_in(text) for _at, text in attempts) == 201
    assert [at < 401 for at, text in attempts if "XID_79" in text] == [True]
    assert all(b - a >= 1 for (a, _), (b, _) in itertools.pairwise(attempts[:-1]))


@VIRTUAL_TIME
async def test_a_failed_post_is_made_later_with_what_came_since_and_not_before_retry_after():
    async with posting([PostFailure("HTTP 429", 120), PostFailure("HTTP 500")]) as (poster, tried):
        poster.add("node1", event("XID_13"))
        await asyncio.sleep(1.2)
        poster.add("node1", event("XID_79", SEVERITY_ERROR))
        await asyncio.sleep(300)
    first, second, last = tried
    assert second[0] - first[0] >= 120
    assert re.findall(r"is late|XID_\d+", last[1]) == ["is late", "XID_13", "XID_79"]


@VIRTUAL_TIME
async def test_at_its_end_it_says_how_much_was_not_posted(capsys):
    async with posting([PostFailure("HTTP 429", 120)]) as (poster, attempts):
        poster.add("node1", event("XID_13"))
        await asyncio.sleep(10)
    assert len(attempts) == 1
    assert capsys.readouterr().err.endswith("not posted to the webhook: 1.\n")
