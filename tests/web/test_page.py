"""`gpustat-svc web`, in headless Chromium."""

import json
import re
import signal

from playwright.async_api import expect

from tests.capacity.holders import Holders
from tests.cli.leased_server import leased_server
from tests.double.machine import Error
from tests.harness import eventually, fetch
from tests.lab import UNSAFE_NAME
from tests.node_faults import SXID, kernel_log, raise_sxid


async def test_the_page_shows_a_lab_and_follows_its_changes(lab, start_web, page):
    await page.goto(start_web(lab.addresses).url)
    await expect(page.locator("#summary")).to_have_text("4 free of 7 on 3 nodes")
    await expect(page.locator(".tile")).to_have_text(["beta3 free", "alpha1 free", "gamma0 free"])
    await expect(page.locator("#usage tbody tr")).to_have_text(["ada260.0 GiB", "bo110.0 GiB"])
    await page.get_by_label("by pod or job").check()
    await expect(page.locator("#usage tbody tr")).to_have_text(["no pod or job370.0 GiB"])

    beta, alpha = lab.machines["beta"], lab.servers["alpha"]
    beta.raise_xid(beta.gpus[1], 79)
    beta.break_calls(Error.GPU_IS_LOST, beta.gpus[1])
    await expect(page.locator("#problems")).to_contain_text(re.compile("GPU 1 GPU_LOST.*Reboot"))
    lost = page.locator(".gpu", has_text="unhealthy")
    assert not re.search(r"%|GiB|°C", await lost.inner_text())
    with alpha.client.lease(holder=UNSAFE_NAME), Holders(alpha.address) as holders:
        holders.waiting()
        await expect(page.locator("#queue tbody tr")).to_have_count(2)
        await expect(page.locator("#queue")).to_contain_text("<img src=x>")
        await page.get_by_label("with leases").check()
        await expect(page.locator("#events")).to_contain_text(re.compile("<img src=x>.*XID_79"))
        await page.get_by_label("with leases").uncheck()
        await expect(page.locator("#events")).not_to_contain_text("LEASE_GRANTED")
    assert await page.locator("img").count() == 0


async def test_leases_are_marked_counted_and_found_by_their_user(machine, serve, start_web, page):
    with leased_server(machine, serve) as server:
        await page.goto(start_web(server.address).url)
        lingering = r"lingering \([45]\d min left\)"
        tags = ["overrun", "leased", "intruder", "leased", "leased", re.compile(lingering), "free"]
        await expect(page.locator(".gpu .tag")).to_have_text([*tags, re.compile("GiB to lease")])
        await expect(page.locator(".gpu .memory").last).to_have_text("host 20.0 / 120.0 GiB")
        totals = ["ada180.0 GiB", "bo257.0 GiB", "cy18.0 GiB"]
        await expect(page.locator("#usage tbody tr")).to_have_text(totals)
        await expect(page.locator("#queue td:first-child")).to_have_text(
            [
                "greedyuser booverrun by 32,768 MiB",
                "sweepuser ada",
                re.compile(f"scheduleruser cy{lingering}"),
            ]
        )
        await expect(page.locator("#events li")).to_have_count(2)
        await expect(page.locator("#events li .warn")).to_have_count(2)
        for code in ("GPU 0 LEASE_OVERRUN", "GPU 1 LEASE_INTRUDED"):
            await expect(page.locator("#events")).to_contain_text(code)
        await page.get_by_label("Filter").fill("ada")
        await expect(page.locator(".gpu .model b")).to_have_text(["1"])
        await page.locator(".gpu").click()
        await expect(page.get_by_role("dialog").locator("tbody").last).to_contain_text(
            "train intruder"
        )


async def test_faults_of_the_node_are_shown_beside_healthy_gpus_and_in_an_outage(
    lab, start_web, page
):
    beta = lab.machines["beta"]
    lab.restart("alpha", "--expect-gpus", 3)
    lab.restart("beta", *kernel_log(beta))
    (missing,) = lab.servers["alpha"].fresh().conditions
    await page.goto(start_web(lab.addresses).url)
    await expect(page.locator("#summary")).to_have_text("4 free of 7 on 3 nodes1 node with a fault")
    await expect(page.locator(".tile").nth(1)).to_have_text("alpha1 freeGPU_MISSING")
    await expect(page.locator(".node .problem")).to_have_text(f"GPU_MISSING {missing.message}")
    for words in (f"alpha GPU_MISSING{missing.message}", missing.remedy.replace("`", "")):
        await expect(page.locator("#problems")).to_contain_text(words)
    await expect(page.locator("#events li")).to_contain_text(["alpha GPU_MISSING"])
    await expect(page.locator("#events .remedy")).to_have_text(missing.remedy.replace("`", ""))
    await page.locator(".node", has_text="alpha").locator(".gpu").first.click()
    await expect(page.get_by_role("dialog")).to_contain_text("Node GPU_MISSING")
    await page.keyboard.press("Escape")
    for text, gpu_count, event_count in (("beta", 4, 0), ("fault", 2, 1), ("missing free", 1, 1)):
        await page.get_by_label("Filter").fill(text)
        await expect(page.locator(".gpu")).to_have_count(gpu_count)
        await expect(page.locator("#events li")).to_have_count(event_count)

    beta.break_calls(Error.DRIVER_NOT_LOADED)
    raise_sxid(beta)
    await page.get_by_label("Filter").fill("sxid")
    await expect(page.locator(".node .problem .tag")).to_have_text(["DRIVER_NOT_LOADED", SXID])
    await expect(page.locator("#summary")).to_contain_text("2 nodes with a fault")
    await expect(page.locator("#problems")).to_contain_text(f"beta {SXID}")


async def test_the_filter_and_the_details_work_by_keyboard(lab, start_web, page):
    await page.goto(start_web(lab.addresses).url)
    await expect(page.locator(".gpu")).to_have_count(7)
    await page.keyboard.type("/free BETA")
    await expect(page.locator(".gpu")).to_have_count(3)
    await page.get_by_label("Filter").fill("(no [such")
    await expect(page.locator("#nodes")).to_have_text("No GPU matches the filter.")
    await expect(page.locator("#summary")).to_have_text("4 free of 7 on 3 nodes")
    await expect(page.locator("#shown")).to_have_text("0 of 7 shown")
    await page.get_by_label("Filter").fill("bo")
    for key in (*["Tab"] * 7, "Enter"):  # The links to the panels and the node's tile come first.
        await page.keyboard.press(key)
    dialog = page.get_by_role("dialog", name="gamma GPU 0")
    await expect(dialog).to_contain_text("<img src=x>[red]")
    assert await page.locator("img").count() == 0
    # The utilization is 20%, and the chart's y axis points down.
    line = dialog.locator("path.line").first
    await expect(line).to_have_attribute("d", re.compile(r"^M[\d.]+,80 [\d.]+,80"))
    await page.keyboard.press("Escape")
    lab.machines["gamma"].gpus[0].utilization = (77, 0)
    lab.machines["gamma"].save()
    await expect(page.locator(".gpu:focus")).to_contain_text("77%")


async def test_stale_figures_are_hidden_until_the_node_or_the_page_recovers(lab, start_web, page):
    web, beta = start_web(lab.addresses), lab.servers["beta"]
    await page.goto(web.url)
    await expect(page.locator(".gpu")).to_have_count(7)
    beta.process.send_signal(signal.SIGSTOP)
    try:
        await expect(page.locator(".node .problem")).to_contain_text("stopped sending snapshots")
        await expect(page.locator(".gpu")).to_have_count(3)
    finally:
        beta.process.send_signal(signal.SIGCONT)
    await expect(page.locator(".gpu")).to_have_count(7)

    web.stop()
    await expect(page.get_by_role("alert")).to_contain_text("Reconnecting")
    await expect(page.locator(".gpu").first).to_be_hidden()
    start_web(lab.addresses, web.url.split("/")[2])
    await expect(page.locator(".gpu").first).to_be_visible()
    await expect(page.get_by_role("alert")).to_be_hidden()


async def test_the_page_fits_a_phone_in_light_and_dark(simulated, start_web, page):
    await page.set_viewport_size({"width": 360, "height": 740})
    await page.goto(start_web(simulated.address).url)
    await expect(page.locator(".gpu").nth(3)).to_contain_text("idle 4 h")
    await page.locator(".gpu").nth(7).click()
    await expect(page.get_by_role("dialog")).to_contain_text("3g.40gb")
    for selector in ("html", "dialog"):
        assert await page.locator(selector).evaluate("e => e.scrollWidth <= e.clientWidth")
    for scheme, color in (("light", "rgb(244, 245, 247)"), ("dark", "rgb(16, 19, 24)")):
        await page.emulate_media(color_scheme=scheme)
        await expect(page.locator("body")).to_have_css("background-color", color)


def test_the_server_is_read_only_and_answers_only_to_its_own_names(simulated, start_web):
    url = start_web(simulated.address).url
    assert fetch(url, headers={"Host": "localhost:8080"})[0] == 200
    assert fetch(f"{url}state", headers={"Host": "elsewhere.test"})[0] == 403
    assert fetch(f"{url}state", {})[0] == 405
    assert fetch(f"{url}state?after=soon") == (400, "`after` must be a number.")
    assert fetch(f"{url}static/..%2fapp.py")[0] in (403, 404)
    last = json.loads(fetch(f"{url}state")[1])["history"][-1]["time"]
    assert all(
        s["time"] > last for s in json.loads(fetch(f"{url}state?after={last}")[1])["history"]
    )


def test_a_hidden_gpu_stays_off_the_page(machine, serve, start_web):
    server = serve(CUDA_VISIBLE_DEVICES="1")
    server.fresh()
    for gpu in machine.gpus[:2]:
        machine.raise_xid(gpu, 79)
    url = start_web(server.address).url + "state"
    body = eventually(lambda: json.loads(text := fetch(url)[1])["state"]["events"] and text)
    assert machine.gpus[1].uuid in body
    assert not re.search(rf'{machine.gpus[0].uuid}|"index":0|"0":', body)
