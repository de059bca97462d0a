import re
from contextlib import ExitStack

import pytest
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


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    """The addresses of a `mixed_lab`, which is shared by tests that change nothing in it."""
    with mixed_lab(tmp_path_factory.mktemp("mixed")) as servers:
        yield ",".join(server.address for server in servers.values())


@pytest.fixture
async def page():
    """A page that fails its test if it has a script error, or asks another host for anything."""
    errors, urls = [], []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program("chromium"))
        page = await browser.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        # An error in drawing is caught with those of the network, and logged.
        page.on("console", lambda m: re.search("fetch|signal", m.text) or errors.append(m.text))
        yield page
        await browser.close()
    assert [error for error in errors if "ERR_" not in str(error)] == []
    assert all(url.startswith("http://127.0.0.1:") for url in urls)
