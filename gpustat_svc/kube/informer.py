"""Keeps one kind of object current: by a list, then a watch, and a new list if that fails."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing

from gpustat_svc.kube.api import ApiError, Kind, KubeApi
from gpustat_svc.kube.objects import Json

RETRY = 1.0
GONE = 410  # The version is too old to watch from.

log = logging.getLogger(__name__)


class Informer:
    def __init__(
        self, api: KubeApi, kind: Kind, put: Callable[[Json], None], drop: Callable[[str], None]
    ) -> None:
        """`drop` is given the UID of an object that was `put`."""
        self.current = False
        self._api = api
        self._kind = kind
        self._put = put
        self._drop = drop
        self._uids: set[str] = set()
        self._version = ""

    async def load(self) -> None:
        """Raises ApiError."""
        listed, version = set(), ""
        async for page in self._api.pages(self._kind):
            version = page["metadata"]["resourceVersion"]
            for item in page["items"]:
                listed.add(item["metadata"]["uid"])
                self._apply("ADDED", item)
        for uid in self._uids - listed:
            self._drop(uid)
        self._uids, self._version, self.current = listed, version, True

    async def follow(self) -> None:
        while True:
            try:
                if not self._version:
                    await self.load()
                async with aclosing(
                    self._api.events(self._kind, self._version, self._on_open)
                ) as events:
                    async for event in events:
                        self._apply(event["type"], event["object"])
                        self._version = event["object"]["metadata"]["resourceVersion"]
            except ApiError as error:
                # A server that was restored from a backup says that the version is too new.
                self._version = "" if error.status else self._version
                if self.current and error.status != GONE:
                    log.warning("Cannot watch the %s: %s", self._kind, error)
                self.current = False
                await asyncio.sleep(RETRY)

    def _on_open(self) -> None:
        self.current = True

    def _apply(self, change: str, item: Json) -> None:
        if change == "DELETED":
            self._uids.discard(item["metadata"]["uid"])
            self._drop(item["metadata"]["uid"])
        elif change != "BOOKMARK":
            self._uids.add(item["metadata"]["uid"])
            self._put(item)
