"""Getting around the page: by keyboard, by its URL, and on a phone."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from playwright.async_api import expect

from benchmarks.agents import address_of
from tests.capacity.holders import Holders
from tests.harness import environment, free_port

ROOT = Path(__file__).parents[2]
PHONE = {"width": 320, "height": 568}
FITS = "element => element.scrollWidth <= element.clientWidth"


async def test_the_details_have_the_holder_scales_and_what_each_mig_device_has_left(
    mixed, start_web, page
):
    await page.goto(start_web(mixed).url + "?filter=leased")
    await page.locator(".gpu").click()
    dialog = page.get_by_role("dialog")
    await expect(dialog.locator("tbody")).to_contain_text("sweepwhole")
    await expect(dialog.locator(".scale")).to_have_text(["100%0%", "80.0 GiB0"])
    await page.keyboard.press("Escape")
    await page.get_by_label("Filter").fill("mig")
    await page.locator(".gpu").click()
    free_slice = dialog.locator("tr", has_text="1g.10gb free")
    await expect(free_slice.locator("td").last).to_have_text(re.compile(r"9\.\d GiB"))
    await expect(dialog.locator("dd").last).to_have_text("by MIG device")


async def test_back_closes_the_details_and_a_reload_keeps_the_view(mixed, start_web, page):
    await page.goto(url := start_web(mixed).url)
    await page.get_by_label("Filter").fill("ada")
    await page.get_by_label("by pod or job").check()
    await page.locator(".gpu").click()
    dialog = page.get_by_role("dialog", name="node1 GPU 0")
    link = await dialog.get_by_role("link", name="Link").evaluate("link => link.href")
    await page.reload()
    await expect(dialog).to_be_visible()
    await page.go_back()
    await expect(dialog).to_be_hidden()
    await expect(page.get_by_label("Filter")).to_have_value("ada")
    await expect(page.get_by_label("by pod or job")).to_be_checked()
    await expect(page.locator(".gpu")).to_have_count(1)
    await page.go_forward()
    await dialog.get_by_role("button", name="Close").click()
    await expect(page).to_have_url(f"{url}?filter=ada&by=workload")

    await page.goto(link)
    await dialog.get_by_role("button", name="Close").click()
    await expect(page).to_have_url(url)
    for key, words in (("<b>", "names a node"), (f"{mixed.split(',')[0]}/9", "does not list")):
        await page.goto(f"{url}?gpu={key}&by=]")
        await expect(page.get_by_role("dialog")).to_contain_text(words)


async def test_a_skip_link_reaches_the_panels_where_the_focus_is_plain(mixed, start_web, page):
    await page.goto(start_web(mixed).url)
    await expect(page.locator(".gpu")).to_have_count(15)
    await page.keyboard.press("Tab")
    await expect(page.locator(":focus")).to_have_text("Skip to the panels")
    await page.keyboard.press("Enter")
    await page.keyboard.press("Tab")
    label = page.locator("label", has=page.locator(":focus"))
    await expect(label).to_have_text("by user")
    await expect(label).to_have_css("outline", re.compile("solid 3px"))


async def test_the_focus_stays_on_a_gpu_whose_node_moves_up(lab, start_web, page):
    await page.goto(start_web(lab.addresses).url)
    await expect(page.locator(".node h2")).to_have_text(["beta", "alpha", "gamma"])
    await page.locator(".node", has_text="alpha").locator(".gpu").first.focus()
    with lab.servers["beta"].client.lease(gpu_count=3):
        await expect(page.locator(".node h2")).to_have_text(["alpha", "beta", "gamma"])
        await expect(page.locator(".node").first.locator(".gpu").first).to_be_focused()


async def test_long_names_do_not_make_a_phone_scroll_sideways(machine, serve, start_web, page):
    machine.add_process(machine.gpus[0], "W" * 15)
    server = serve(NODE_NAME="gpu-server-with-a-long-name-01.cluster.example.org")
    await page.set_viewport_size(PHONE)
    with Holders(server.address) as holders:
        holders.granted(2**36, holder="W" * 100, filter={"devices": ["0"]})
        holders.waiting(2**36, holder="W" * 100, gpu_count=4)
        await page.goto(start_web(server.address).url + "?routine=1")
        await expect(page.locator("#queue tbody tr")).to_have_count(2)
        for element in await page.locator("html, section").all():
            assert await element.evaluate(FITS)
        await page.locator(".gpu").first.click()
        await expect(page.get_by_role("dialog")).to_contain_text("LEASE_GRANTED")
        assert await page.get_by_role("dialog").evaluate(FITS)


@contextmanager
def copies_of_the_simulated_node(count, log):
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.lab_agents", str(port), str(count), log]
    with subprocess.Popen(command, env=environment(), cwd=ROOT) as agents:
        try:
            yield [f"{address_of(number)}:{port}" for number in range(count)]
        finally:
            agents.kill()


async def test_on_a_phone_forty_nodes_leave_the_filter_and_the_panels_at_hand(
    serve, start_web, page, tmp_path
):
    await page.set_viewport_size(PHONE)
    with copies_of_the_simulated_node(39, tmp_path / "calls") as busy:
        empty = serve(NODE_NAME="empty").address
        await page.goto(start_web(",".join([*busy, empty])).url)
        await expect(page.locator("#summary")).to_contain_text("on 40 nodes")
        await expect(page.locator(".tile").first).to_have_text("empty4 free")
        await expect(page.locator(".tile").first).to_be_in_viewport()
        await page.locator(".node").nth(20).scroll_into_view_if_needed()
        await expect(memory := page.get_by_role("link", name="Memory")).to_be_in_viewport()
        await memory.click()
        await expect(page.locator("#usage tr").first).to_be_in_viewport()
        await expect(page.get_by_label("Filter")).to_be_in_viewport()
        await page.get_by_label("Filter").fill("node7")
        await expect(page.locator("#shown")).to_have_text("8 of 316 shown")
        await expect(page.locator(".gpu").first).to_be_in_viewport()
        assert await page.locator("html").evaluate(FITS)
