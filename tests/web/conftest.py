import inspect
import re
from contextlib import ExitStack

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.harness import TIMEOUT_SECONDS, environment, eventually
from tests.launcher import launch
from tests.prerequisites import program
from tests.web.mixed_lab import mixed_lab

expect.set_options(timeout=TIMEOUT_SECONDS * 1000)


class Web:
    """The command, on a free loopback port unless `listen` says where."""

    def __init__(self, log, servers, listen="127.0.0.1:0"):
        arguments = ["web", "--server", servers, "--listen", listen]
        self.process, self._log = launch(arguments, env=environment(), stdout=log, stderr=log), log
        self.url = eventually(lambda: re.search(r"the page at (\S+)", log.read_text()))[1]

    def stop(self):
        self.process.terminate()
        assert self.process.wait(TIMEOUT_SECONDS) == 0
        assert "Traceback" not in self._log.read_text()


@pytest.fixture
def start_web(tmp_path_factory):
    with ExitStack() as cleanup:

        def start(*arguments):
            web = Web(tmp_path_factory.mktemp("web") / "log", *arguments)
            cleanup.callback(web.stop)
            return web

        yield start


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """The addresses of a `mixed_lab`, which is shared by tests that change nothing in it.

    It cannot last for a whole run, because its lease is shown as idle after five minutes.
    """
    with mixed_lab(tmp_path_factory.mktemp("mixed")) as servers:
        yield ",".join(server.address for server in servers.values())


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(obj):
    # Starting Chromium costs more than most of these tests, so they share one, and its event loop.
    if inspect.iscoroutinefunction(obj) and obj.__name__.startswith("test_"):
        pytest.mark.asyncio(loop_scope="session")(obj)
        pytest.mark.xdist_group("browser")(obj)


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def browser():
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=program("chromium"))


@pytest_asyncio.fixture(loop_scope="session")
async def page(browser):
    """A page that fails its test if it has a script error, or asks another host for anything."""
    errors, urls = [], []
    async with await browser.new_page() as page:
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        # An error in drawing is caught with those of the network, and logged.
        page.on("console", lambda m: re.search("fetch|signal", m.text) or errors.append(m.text))
        yield page
    assert [error for error in errors if "ERR_" not in str(error)] == []
    assert all(url.startswith("http://127.0.0.1:") for url in urls)
