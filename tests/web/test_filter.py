"""One table of filters, typed into the page in Chromium and into `watch` in tmux."""

import re

from playwright.async_api import expect

ALL = {"node1": "01", "node10": "01234", "sim": "01234567"}
# What each filter shows of the mixed lab: the indices of each node's GPUs.
CASES = {
    "free": {"node1": "1", "sim": "45"},
    "“Free”": {"node1": "1", "sim": "45"},
    "freeman": {"node10": "1"},
    "freem": {"node10": "1"},
    "node1": {"node1": "01"},
    "node10": {"node10": "01234"},
    "node": {"node1": "01", "node10": "01234"},
    "node10 gpu 1": {"node10": "1"},
    "a10": {"node1": "01"},
    "a100": {"node10": "0124"},
    "A100-SXM4": {"node10": "0124"},
    "RTX 6000 Ada": {"node10": "3"},
    "6000 ada cordoned": {"node10": "3"},
    "processes unknown": {"node10": "4"},
    "whole": {"node10": "2"},
    "held back": {"node10": "2"},
    "NVIDIA H100": {"sim": "01234567"},
    "nvidia": ALL,
    "ada": {"node1": "0"},
    "bob": {"node1": "0", "node10": "0"},
    "bob a100": {"node10": "0"},
    "idle": {"sim": "3"},
    "mig": {"sim": "7"},
    "MIG: free": {"sim": "7"},
    "1g.10gb": {"sim": "7"},
    "leased": {"node10": "2"},
    "sweep": {"node10": "2"},
    "zoe": {"node10": ""},
    "tune.py": {"node10": ""},
    "waiting": {"node10": ""},
    "cordoned": {"node10": "3"},
    "unhealthy": {},
    "healthy node10": {"node10": "0124"},
    "degraded": {"sim": "6"},
    "airflow": {"sim": "6"},
    "unknown": {"node10": "4"},
    "pod notebooks/jupyter-4": {"sim": "3"},
    "vllm": {"sim": "2"},
    "41210": {"sim": "0"},
    "simulated": {"sim": "01234567"},
    "GPU-a1c0": {"node1": "1", "node10": "1"},
    "c0ffee": {},
    "fault": {},
    "(no [such": {},
}


def shown_count(expected):
    return f"{len(''.join(expected.values()))} of 15 shown"


async def test_the_page_filters_by_the_table(mixed, start_web, page):
    await page.goto(start_web(mixed).url)
    await expect(page.locator(".gpu")).to_have_count(15)
    for text, expected in CASES.items():
        await page.get_by_label("Filter").fill(text)
        shown = {}
        for node in await page.locator(".node").all():
            indices = await node.locator(".model b").all_inner_texts()
            shown[await node.locator("h2").inner_text()] = "".join(indices)
        assert shown == expected, text
        assert set(await page.locator(".tile > bdi").all_inner_texts()) == set(expected), text
        assert await page.locator("#shown").inner_text() == shown_count(expected)


def test_watch_filters_by_the_table(mixed, tmux):
    tmux.watch("--server", mixed, columns=160, rows=50)
    tmux.shows("15 GPUs")
    for text, expected in CASES.items():
        screen = filtered(tmux, text)
        blocks = re.findall(r"(?m)^(\S+) \(127.*\n((?:  \d .*\n)*)", screen)
        shown = {name: "".join(row[2] for row in rows.splitlines()) for name, rows in blocks}
        assert shown == expected, text
        assert screen.splitlines()[0].endswith(shown_count(expected))


def filtered(tmux, text):
    tmux.press("/", "C-u", text, "Enter")
    return tmux.shows(f"Filter: {re.escape(text)}\n q quit")


async def test_a_filter_changes_no_total_and_says_what_it_hides_on_the_page(mixed, start_web, page):
    await page.goto(start_web(mixed).url)
    summary = "3 free of 15 on 3 nodes1 cordoned"
    await expect(page.locator("#summary")).to_have_text(summary)
    await page.get_by_label("Filter").fill("ada")
    await expect(page.locator("#usage tbody tr")).to_have_text(["bob285.0 GiB", "ada15.0 GiB"])
    await expect(page.locator("#usage .note")).to_contain_text(
        ["2 of 9 owners shown", "Some use of 1 other GPU has no known owner."]
    )
    await expect(page.locator("#summary")).to_have_text(summary)
    await expect(page.locator(".node .heading")).to_contain_text("1 of 2 shown")
    await expect(page.locator("#queue")).to_have_text("The filter hides 1 lease and 1 waiter.")
    await expect(page.locator("#events")).to_contain_text("The filter hides")
    await expect(page.locator("#events")).not_to_contain_text("No recent event")
    await page.get_by_label("Filter").fill("zoe")
    await expect(page.locator(".node .waiter")).to_have_text(
        "zoe: tune.py is waiting for 1 × whole."
    )
    await expect(page.locator("#queue tbody tr")).to_contain_text(["zoe: tune.pynode10"])


def test_a_filter_changes_no_total_and_says_what_it_hides_in_watch(mixed, tmux):
    tmux.watch("--server", mixed, columns=160, rows=50)
    tmux.shows("^3 nodes   15 GPUs, 3 free, 1 cordoned\n")
    totals = (
        r"2 of 9 users, with their totals .*\nSome use of 1 other .*\n"
        r"User.*\nbob +2 +85.0 GiB .*\nada +1 +5.0 GiB .*\n\n"
    )
    assert re.search(totals, filtered(tmux, "ada"))
    assert re.search(r"Waiter\nnode10 +1 +whole .* zoe: tune.py", filtered(tmux, "zoe"))
    tmux.press("Tab")
    processes = filtered(tmux, "ada")
    assert "1 of 12 processes shown" in processes
    assert ("bob" in processes, "GPUs that may have more processes: 1." in processes) == (
        False,
        True,
    )


def test_watch_on_one_node_counts_what_it_shows_and_keeps_the_queue(mixed, tmux):
    tmux.watch("--server", mixed.split(",")[1], columns=120, rows=40)
    tmux.shows("cordoned")
    screen = filtered(tmux, "bob")
    assert screen.startswith("node10   1 of 5 shown  driver")
    assert ("zoe" in screen, "1 hidden by the filter" in screen) == (False, True)
    assert "zoe: tune.py" in filtered(tmux, "zoe")
