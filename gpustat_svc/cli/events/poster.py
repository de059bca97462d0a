"""Decides when to post. Adding an event never waits, however slow the webhook is."""

import asyncio
import math
from collections.abc import Awaitable, Callable

import anyio

from gpustat_svc._base.backoff import Backoff
from gpustat_svc.cli.events.digest import Digest
from gpustat_svc.cli.events.webhook import PostFailure
from gpustat_svc.cli.output import print_notice
from gpustat_svc.v1.events_pb2 import Event

# One fault causes several events, which this gathers into one post. It also keeps to Slack's limit
# of one post a second: https://api.slack.com/apis/rate-limits
GATHER_SECONDS = 1.0
# While events keep coming, or posts keep failing, the pause between posts doubles up to a limit.
FIRST_PAUSE_SECONDS = 2.0
LONGEST_PAUSE_SECONDS = 60.0
LAST_POST_SECONDS = 3.0


class Poster:
    """Posts the events that are added, while `run` runs."""

    def __init__(self, post: Callable[[str], Awaitable[PostFailure | None]]) -> None:
        self._post = post
        self._waiting = Digest()
        self._has_events = asyncio.Event()
        self._failure: PostFailure | None = None  # That of the last attempt.
        self._refused_until = -math.inf  # The end of the server's Retry-After.

    def add(self, node: str, event: Event) -> None:
        self._waiting.add(node, event)
        self._has_events.set()

    async def run(self) -> None:
        """Post until cancelled, and then try briefly to post what is left."""
        try:
            await self._post_forever()
        finally:
            if self._waiting.count and anyio.current_time() >= self._refused_until:
                with anyio.move_on_after(LAST_POST_SECONDS, shield=True):
                    await self._try_to_post()
            if count := self._waiting.count:
                print_notice(f"Events that were not posted to the webhook: {count:,}.")

    async def _post_forever(self) -> None:
        pauses = Backoff(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
        pause_ends_at = -math.inf
        posted_errors: set[tuple[str, str]] = set()
        while True:
            await self._has_events.wait()
            if anyio.current_time() > pause_ends_at + LONGEST_PAUSE_SECONDS:
                pauses.reset()
                posted_errors = set()
            await anyio.sleep(GATHER_SECONDS)
            # Only a new error does not wait for the end of a pause.
            if anyio.current_time() < pause_ends_at and self._waiting.errors <= posted_errors:
                continue
            posted_errors |= await self._post_until_accepted()
            pause_ends_at = anyio.current_time() + pauses.next()

    async def _post_until_accepted(self) -> set[tuple[str, str]]:
        """Post all that waits, and return its errors."""
        delays = Backoff(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
        while True:
            errors = self._waiting.errors
            if not (failure := await self._try_to_post()):
                return errors
            self._refused_until = anyio.current_time() + failure.retry_after
            await anyio.sleep(max(delays.next(), failure.retry_after))

    async def _try_to_post(self) -> PostFailure | None:
        """Post all that waits. Unless that succeeds, it goes on waiting with what came since."""
        sending, self._waiting = self._waiting, Digest()
        self._has_events.clear()
        heading = "This is late, because earlier posts failed.\n" if self._failure else ""
        is_posted = False
        try:
            failure = await self._post(heading + sending.text())
            is_posted = not failure
        finally:
            if not is_posted:
                sending.extend(self._waiting)
                self._waiting = sending
        if failure and not (self._failure and self._failure.cause == failure.cause):
            print_notice(f"Cannot post to the webhook: {failure.cause}. The events are kept.")
        elif self._failure and not failure:
            print_notice("The webhook works again.")
        self._failure = failure
        return failure
