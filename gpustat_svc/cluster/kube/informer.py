"""Keeps a controller's copy of one kind of object up to date, like client-go's informers."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from http import HTTPStatus

from gpustat_svc.cluster.kube.api import ApiError, Kind, KubeApi
from gpustat_svc.cluster.kube.objects import Json

PAGE_SIZE = 500
RETRY_INTERVAL_SECONDS = 1.0

log = logging.getLogger(__name__)


@dataclass
class Informer:
    """Lists and then watches one kind of object, and passes each change to a callback."""

    api: KubeApi
    kind: Kind
    on_update: Callable[[Json], None]  # Takes an object that was added, modified or listed again.
    on_delete: Callable[[str], None]  # Takes the UID of an object that is gone.
    selectors: Json = field(default_factory=dict)  # `fieldSelector`, `labelSelector` or both.
    # False before the first list, and whenever changes may be missed because the watch is down.
    synced: bool = field(default=False, init=False)
    _uids: set[str] = field(default_factory=set, init=False)
    _version: str = field(default="", init=False)

    async def relist(self) -> None:
        """List every object, and report those that have disappeared. Raises ApiError."""
        listed, token = set(), None
        while True:
            query = {**self.selectors, "limit": PAGE_SIZE, "continue": token}
            page = await self.api.list(self.kind, query)
            for item in page["items"]:
                listed.add(item["metadata"]["uid"])
                self._apply("ADDED", item)
            if not (token := page["metadata"].get("continue")):
                break
        for uid in self._uids - listed:
            self.on_delete(uid)
        self._uids, self._version, self.synced = listed, page["metadata"]["resourceVersion"], True

    async def run(self) -> None:
        """Watch until cancelled, and retry after every failure."""
        while True:
            try:
                if not self._version:
                    await self.relist()
                watch = self.api.watch(self.kind, self.selectors, self._version)
                async with aclosing(watch) as events:
                    async for event in events:
                        self.synced = True
                        self._apply(event["type"], event["object"])
                        self._version = event["object"]["metadata"]["resourceVersion"]
            except ApiError as error:
                # Any error status forces a new list, and not only 410 Gone (version too old),
                # because a server that was restored from a backup finds the version too new.
                self._version = "" if error.status else self._version
                if self.synced and error.status != HTTPStatus.GONE:
                    log.warning("Cannot watch the %s: %s", self.kind, error)
                self.synced = False
                await asyncio.sleep(RETRY_INTERVAL_SECONDS)

    def _apply(self, event_type: str, item: Json) -> None:
        if event_type == "DELETED":
            self._uids.discard(item["metadata"]["uid"])
            self.on_delete(item["metadata"]["uid"])
        elif event_type != "BOOKMARK":
            self._uids.add(item["metadata"]["uid"])
            self.on_update(item)
