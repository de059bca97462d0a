"""Runs nvitop-exporter on the loopback port that is given as the only argument."""

import sys

from nvitop_exporter import cli, exporter

if __name__ == "__main__":
    # The exporter would look up a route to an outside host, in order to learn its own address.
    cli.get_ip_address = exporter.get_ip_address = lambda: "127.0.0.1"
    sys.argv[1:] = ["--bind-address", "127.0.0.1", "--port", sys.argv[1], "--interval", "1"]
    sys.exit(cli.main())
