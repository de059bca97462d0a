"""A certificate authority for tests, with certificates for a server and a client."""

import trustme

from gpustat_client import Tls


class Pki:
    """A new CA and its files in a directory: ca, server.crt, server.key, client.crt and client.key.

    `one_way` and `mutual` are the options for `serve`, and `client` is the settings for a client.
    """

    def __init__(self, directory):
        self.directory = directory
        directory.mkdir(exist_ok=True)
        authority = trustme.CA()
        authority.cert_pem.write_to_path(directory / "ca")
        for name in ("server", "client"):
            issued = authority.issue_cert("node.test", "127.0.0.1")
            issued.cert_chain_pems[0].write_to_path(directory / f"{name}.crt")
            issued.private_key_pem.write_to_path(directory / f"{name}.key")
        self.ca, self.cert, self.key = (directory / n for n in ("ca", "server.crt", "server.key"))
        self.one_way = ["--tls-cert", self.cert, "--tls-key", self.key]
        self.mutual = [*self.one_way, "--tls-client-ca", self.ca]
        self.client = Tls(ca=self.ca, cert=directory / "client.crt", key=directory / "client.key")
