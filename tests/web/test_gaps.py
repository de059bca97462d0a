"""The page says so wherever something is unknown, stale or cut."""

import re
import signal
from datetime import datetime

from playwright.async_api import expect

from tests.capacity.holders import Holders
from tests.double.machine import Error
from tests.web.mixed_lab import CORDON_TIME


async def test_memory_whose_holder_is_unknown_is_shown_and_counted(mixed, start_web, page):
    await page.goto(start_web(mixed).url + "?filter=unknown")
    await expect(page.locator(".gpu .use")).to_have_text("unknown 30.0 GiB")
    await expect(page.locator("#usage tbody tr")).to_have_text("unknown130.0 GiB")
    await page.locator(".gpu").click()
    for words in ("The driver did not list them.", "do not account for 30.0 GiB."):
        await expect(page.get_by_role("dialog")).to_contain_text(words)


async def test_a_sum_with_an_unknown_part_is_a_lower_bound(machine, serve, start_web, page):
    machine.write_file("etc/passwd", "ada:x:1000:1::/:\n")
    machine.add_process(machine.gpus[0])
    machine.add_process(machine.gpus[0], used=2**64 - 1)  # This is NVML's "not available".
    await page.goto(start_web(serve().address).url)
    await expect(page.locator(".gpu .use").first).to_have_text("ada ≥ 1.0 GiB")
    await expect(page.locator("#usage tbody tr")).to_have_text("ada1≥ 1.0 GiB")


async def test_an_old_cordon_has_its_date_and_is_no_fault(mixed, start_web, page):
    await page.goto(start_web(mixed).url + "?filter=cordoned")
    await expect(page.locator(".gpu .tag")).to_have_text("cordoned")
    await expect(page.locator("#summary .tag")).to_have_text("1 cordoned")
    since = datetime.fromtimestamp(CORDON_TIME)
    cordon = page.locator("#problems li", has_text="CORDONED")
    date = rf"Since {since:%b} {since.day}, .*:{since:%M:%S}"
    await expect(cordon).to_contain_text(re.compile(date))
    # The remedy's command is set as code, but the reason is somebody's own text.
    await expect(cordon.locator("code")).to_have_text("gpustat-svc uncordon")
    await expect(cordon).to_contain_text("new `fan`")
    await expect(page.locator("#events li").first).to_contain_text(re.compile(r"\d\d:\d\d:\d\d"))


async def test_the_queue_and_the_totals_are_unknown_for_a_node_that_is_away(lab, start_web, page):
    gamma = lab.servers["gamma"]
    await page.goto(start_web(lab.addresses).url)
    await expect(page.locator("#queue")).to_have_text("Nobody is waiting.")
    with Holders(gamma.address) as holders:
        holders.waiting()
        await expect(page.locator("#queue tbody tr")).to_have_count(1)
        gamma.process.send_signal(signal.SIGSTOP)
        try:
            await expect(page.locator("#queue")).to_have_text("The queue on gamma is unknown.")
            await expect(page.locator("#usage .note")).to_have_text("Use on gamma is unknown.")
        finally:
            gamma.process.send_signal(signal.SIGCONT)
    gamma.stop()
    await expect(page.locator("#problems code")).to_have_text("gpustat-svc serve")
    assert "`" not in await page.locator("body").inner_text()


async def test_nothing_is_free_or_empty_while_holders_may_return(serve, start_web, page):
    await page.goto(start_web(serve("--lease-grace", 300, NODE_NAME="n").address).url)
    await expect(page.locator("#summary")).to_have_text("0 free of 4 on 1 node4 unknown")
    await expect(page.locator("#queue")).to_have_text("The queue on n is unknown.")
    await expect(page.locator("#usage")).to_have_text("Leases on n may be missing.")


async def test_a_long_queue_and_a_crowded_gpu_count_what_they_leave_out(serve, start_web, page):
    server = serve()
    with Holders(server.address) as holders:
        for number in range(8):
            holders.granted(2**30, holder=f"job{number}", filter={"devices": ["0"]})
        for _ in range(22):
            holders.waiting(filter={"devices": ["0"]})
        await page.goto(start_web(server.address).url)
        await expect(page.locator(".gpu .use").first).to_contain_text("job5and 2 more")
        await expect(page.locator("#queue .note")).to_have_text(
            "The nodes do not name 2 more waiters."
        )


async def test_a_fatal_event_outlasts_a_storm_and_a_cut_list_says_so(lab, start_web, page):
    beta = lab.machines["beta"]
    beta.raise_xid(beta.gpus[0], 79)
    await page.goto(start_web(lab.addresses).url)
    await expect(page.locator("#events")).to_contain_text("XID_79")
    await expect(page.locator("#events")).not_to_contain_text("not listed")
    # A server merges quick repeats of one XID, so each of these has another number.
    for machine in lab.machines.values():
        for code in range(900, 922):
            machine.raise_xid(machine.gpus[-1], code)
    await expect(page.locator("#events li")).to_have_count(30)
    await expect(page.locator("#events .note")).to_contain_text("older events are not listed")
    await expect(page.locator("#events")).to_contain_text("XID_79")
    await page.get_by_label("with leases").check()
    with lab.servers["alpha"].client.lease(holder="latest"):
        await expect(page.locator("#events")).to_contain_text("latest got a lease")
    dialog, gpus = (
        page.get_by_role("dialog"),
        page.locator(".node", has_text="beta").locator(".gpu"),
    )
    await gpus.first.click()
    await expect(dialog.locator("ul").last).to_contain_text("XID_79")
    await expect(dialog).not_to_contain_text("not listed")
    await page.keyboard.press("Escape")
    await gpus.last.click()
    await expect(dialog).to_contain_text(re.compile("older events are not listed.*XID_921"))


async def test_the_details_give_the_cause_of_an_outage(machine, serve, start_web, page):
    await page.goto(start_web(serve().address).url)
    await page.locator(".gpu").first.click()
    machine.break_calls(Error.DRIVER_NOT_LOADED)
    dialog = page.get_by_role("dialog")
    await expect(dialog).to_contain_text(re.compile("unavailable.*Node DRIVER_NOT_LOADED"))
    await expect(dialog).not_to_contain_text("GiB")


async def test_a_lost_connection_is_in_view_wherever_the_page_is_scrolled(mixed, start_web, page):
    await page.set_viewport_size({"width": 320, "height": 568})
    web = start_web(mixed)
    await page.goto(web.url)
    await page.locator(".gpu").last.scroll_into_view_if_needed()
    web.stop()
    await expect(page.get_by_role("alert")).to_contain_text("Reconnecting")
    await expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    assert await page.evaluate("scrollY") > 568

    web = start_web(mixed, web.url.split("/")[2])
    await page.locator(".gpu").first.click()
    await page.get_by_role("dialog").locator("h3").last.scroll_into_view_if_needed()
    web.stop()
    await expect(page.get_by_role("dialog").get_by_text("Reconnecting")).to_be_in_viewport(ratio=1)
