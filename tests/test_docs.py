"""Checks the relative links in every Markdown page, and runs the examples in Python."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import environment

ROOT = Path(__file__).parent.parent
MANUAL = (ROOT / "docs/clients.md").read_text() + (ROOT / "docs/jobs.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)


def anchors(page):
    """Return the anchors that GitHub generates for a page's headings."""
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name
)
def test_every_relative_link_and_anchor_exists(page):
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("number", range(len(EXAMPLES)))
def test_each_python_example_runs(serve, closed_port, number):
    address = serve("--simulate").address
    script = EXAMPLES[number].replace("127.0.0.1:50051", address)
    script = script.replace("127.0.0.1:50061", closed_port)
    variables = environment(GPUSTAT_SERVER=address, PYTHONUNBUFFERED="1")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=variables, **pipes) as example:
        line = example.stdout.readline()
        if ".watch(" in script:
            example.kill()
        assert (bool(line), example.communicate()[1]) == (True, b"")
