"""Posts to an incoming webhook of Slack or Mattermost.

The URL is a secret. The messages of urllib's and aiohttp's exceptions contain it or parts of it,
and so may a server's response, so none of their words is passed on.
"""

import asyncio
import os
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp

TIMEOUT_SECONDS = 10.0
MAX_RETRY_AFTER_SECONDS = 3600.0


class PostFailure(NamedTuple):
    """Why a post has failed, and how long the server wants to be left alone."""

    cause: str
    retry_after: float = 0.0


class Webhook:
    """One webhook. Raises ValueError if the URL is malformed."""

    def __init__(self, url: str) -> None:
        self._url = url.strip()
        if not _is_http_url(self._url):
            raise ValueError("The webhook's URL is not of the form https://HOST/PATH.")

    async def post(self, text: str) -> PostFailure | None:
        """Try once to post a text, and return why that failed, if it did."""
        timeout = aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)
        try:
            async with (
                # With trust_env, it obeys https_proxy and no_proxy.
                aiohttp.ClientSession(
                    timeout=timeout, trust_env=True, cookie_jar=aiohttp.DummyCookieJar()
                ) as session,
                # A redirect could turn the POST into a GET, whose success would lose the text.
                session.post(self._url, json={"text": text}, allow_redirects=False) as response,
            ):
                if 200 <= response.status < 300:
                    return None
                retry_after = _seconds_of(response.headers.get("Retry-After", ""))
                return PostFailure(_describe_status(response.status), retry_after)
        except Exception as error:  # A traceback could show the URL, whatever the error is.
            return PostFailure(_describe_error(error))


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return (
        parts.scheme in ("http", "https") and has_address and url.isprintable() and " " not in url
    )


def _seconds_of(retry_after: str) -> float:
    """Return the delay in a Retry-After header, which has seconds or a date, or else 0."""
    seconds = 0.0
    with suppress(ValueError, OverflowError):
        if retry_after.isdigit():
            seconds = float(retry_after)
        else:
            seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
    return min(max(seconds, 0.0), MAX_RETRY_AFTER_SECONDS)


def _describe_status(status: int) -> str:
    if 300 <= status < 400:
        return f"HTTP {status}, a redirect, which is not followed. Give the final URL"
    if 400 <= status < 500 and status != HTTPStatus.TOO_MANY_REQUESTS:
        return f"HTTP {status}. Check the URL, and that the webhook and its channel still exist"
    return f"HTTP {status}"


def _describe_error(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted. SSL_CERT_FILE can name your own CA"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its host name cannot be resolved"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    if isinstance(error, asyncio.TimeoutError):
        return f"no answer within {TIMEOUT_SECONDS:g} s"
    return type(error).__name__
