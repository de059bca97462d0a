"""A real Prometheus on loopback, which scrapes and evaluates twice a second."""

import json
import subprocess
from contextlib import contextmanager, suppress
from urllib.parse import urlencode

import yaml

from tests.harness import fetch, free_port


@contextmanager
def running(program, directory, scrape_configs, rule_file):
    """Yield a function that returns the series of an expression, as pairs of labels and value.

    It returns None until Prometheus answers.
    """
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(rule_file)],
        "scrape_configs": scrape_configs,
    }
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"

    def query(expression):
        with suppress(OSError, ValueError):
            url = f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
            results = json.loads(fetch(url)[1])["data"]["result"]
            return [(result["metric"], float(result["value"][1])) for result in results]

    with subprocess.Popen([program, f"--web.listen-address={address}"], cwd=directory) as process:
        try:
            yield query
        finally:
            process.kill()
