"""nvitop-exporter on a loopback port, which is the one argument."""

import sys

from nvitop_exporter import cli, exporter

if __name__ == "__main__":
    # It would look up a route to an outside address, to learn its own.
    cli.get_ip_address = exporter.get_ip_address = lambda: "127.0.0.1"
    sys.argv[1:] = ["--bind-address", "127.0.0.1", "--port", sys.argv[1], "--interval", "1"]
    sys.exit(cli.main())
