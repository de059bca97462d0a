"""`events --follow --webhook`, with a real server and a local stand-in for the chat."""

import re
import shlex
import subprocess
import time
from email.utils import formatdate
from pathlib import Path

import psutil
import pytest

from gpustat_svc.cli.events.webhook import Webhook
from tests.followers.chat import SECRET
from tests.harness import TIMEOUT_SECONDS, environment, eventually, refused, run
from tests.launcher import COMMAND
from tests.prerequisites import program
from tests.state.test_watch_events import raise_xid

LAB_PAGE = (Path(__file__).parents[2] / "docs/lab.md").read_text()


def test_it_posts_what_matters_and_a_hanging_webhook_blocks_nothing(machine, serve, follow, chat):
    chat.awake.clear()
    with (server := serve()).client.lease("1GiB"):
        raise_xid(machine, server, 79)
    following = follow("--server", server.address, "--since", "1h", GPUSTAT_WEBHOOK=chat.url)
    eventually(lambda: chat.paths)
    raise_xid(machine, server, 48, index=1)
    following.wait_for("XID_48")
    chat.awake.set()
    eventually(lambda: "GPU 1 XID_48" in chat.text)
    assert (chat.text.count("GPU 0 XID_79"), "LEASE_" in chat.text) == (1, False)
    following.process.terminate()
    assert following.process.wait(TIMEOUT_SECONDS) == 0


@pytest.mark.parametrize("status", [307, 404, 429, 500])
def test_a_refused_post_is_made_later_and_the_url_stays_secret(
    machine, serve, follow, chat, status
):
    chat.status, chat.headers = status, {"Location": f"{chat.url}/moved"}
    raise_xid(machine, server := serve(), 79)
    following = follow("--server", server.address, "--since", "1h", "--webhook", chat.url)
    eventually(lambda: len(chat.paths) >= 3)
    chat.status = 200
    eventually(lambda: "works again" in following.stderr)
    assert (chat.text.count("GPU 0 XID_79"), set(chat.paths)) == (1, {f"/hooks/{SECRET}"})
    assert following.stderr.count(f"HTTP {status}") == 1
    assert not re.search(f"xyzzy|{chat.server_port}", following.stdout + following.stderr)


async def test_each_failure_has_a_cause_without_the_url(chat, closed_port, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    causes = {
        f"http://{closed_port}/{SECRET}": "Connection refused",
        chat.url.replace("http:", "https:"): "the TLS handshake failed",
    }
    for url, cause in causes.items():
        assert (await Webhook(url).post("text")).cause == cause
    chat.headers = {"Bad header": SECRET}
    assert (await Webhook(chat.url).post("text")).cause == "ClientResponseError"


async def test_retry_after_may_be_seconds_or_a_date(chat, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    chat.status, date = 429, formatdate(time.time() + 600, usegmt=True)
    for header, seconds in (("120", 120), (date, 600), ("9" * 400, 3600), ("soon", 0), ("-1", 0)):
        chat.headers = {"Retry-After": header}
        failure = await Webhook(chat.url).post("text")
        assert failure.retry_after == pytest.approx(seconds, rel=0.1)


@pytest.mark.parametrize(
    "url", ["xyzzy", "ftp://127.0.0.1/xyzzy", "http://[xyzzy/", "http://127.0.0.1:xyzzy/", ""]
)
def test_a_malformed_url_is_refused_and_not_repeated(url, closed_port):
    line = refused("events", "--server", closed_port, "--follow", "--webhook", url)
    assert line == "The webhook's URL is not of the form https://HOST/PATH."


def test_the_variable_matters_only_with_follow_and_no_mistake_shows_the_url(simulated, chat):
    events = ("events", "--server", simulated.address)
    assert run(*events, GPUSTAT_WEBHOOK="xyzzy").returncode == 0
    assert refused(*events, "--webhook", chat.url) == "--webhook needs --follow."
    assert "xyzzy" not in refused(*events, "--follow", chat.url)
    assert "xyzzy" not in refused(*events, f"--webhok={chat.url}")
    assert "xyzzy" not in run("events", "--help", GPUSTAT_WEBHOOK=chat.url).stdout


def test_the_unit_in_the_manual_is_valid_and_posts(machine, serve, chat, tmp_path):
    unit = re.search(r"```ini\n(.*?)```", LAB_PAGE, re.DOTALL)[1]
    unit = unit.replace("/opt/gpustat-svc/bin/gpustat-svc", COMMAND)
    (path := tmp_path / "gpustat-events.service").write_text(unit)
    verify = [program("systemd-analyze"), "verify", path]
    checked = subprocess.run(verify, capture_output=True, text=True, check=False)
    assert (checked.returncode, checked.stderr) == (0, "")
    assert f"`{re.search('EnvironmentFile=(.*)', unit)[1]}`" in LAB_PAGE

    names = re.findall(r"^(\w+)=", re.search(r"```sh\n(GPUSTAT_SERVER[^`]*)", LAB_PAGE)[1], re.M)
    variables = dict(zip(names, [serve().address, chat.url], strict=True))
    command = shlex.split(re.search("ExecStart=(.*)", unit)[1])
    with subprocess.Popen(command, env=environment(no_proxy="*", **variables)) as service:
        try:
            # Only what happens after the service has connected is news.
            eventually(
                lambda: machine.raise_xid(machine.gpus[0], 48) or time.sleep(1) or chat.posts
            )
            assert SECRET not in " ".join(psutil.Process(service.pid).cmdline()) + unit
        finally:
            service.terminate()
    assert (service.returncode, "XID_48" in chat.text) == (0, True)
