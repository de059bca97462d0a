"""TLS for gRPC: verification, renewed files, invalid files and unsafe addresses."""

import logging
import os
import ssl
import subprocess
import threading
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization

from gpustat_client import AsyncClient, Client, Fleet, GpuStatsError, Tls
from gpustat_svc._base import pem
from gpustat_svc._base.address import TcpAddress
from gpustat_svc._base.errors import StartError
from gpustat_svc.net.security import ListenerSecurity
from tests.harness import TIMEOUT_SECONDS, environment, eventually, first, refused, run
from tests.launcher import launch
from tests.pki import Pki
from tests.server import patches


@pytest.fixture
def pki(tmp_path):
    return Pki(tmp_path / "pki")


def answers(address, tls):
    with Client(address, tls=tls) as client:
        try:
            return len(client.snapshot().gpus) == 4
        except GpuStatsError:
            return False


def test_the_client_verifies_the_servers_ca_and_name(serve, pki, tmp_path):
    address = serve(*pki.one_way).address
    assert answers(address, Tls(ca=pki.ca))
    assert answers(address, Tls(ca=pki.ca, server_name="node.test"))
    assert not answers(address, Tls(ca=pki.ca, server_name="other.test"))
    assert not answers(address, Tls(ca=Pki(tmp_path / "other").ca))
    assert not answers(address, None)


async def test_mutual_tls_admits_only_clients_of_the_ca(serve, pki, tmp_path, socket_path):
    server = serve(*pki.mutual, "--listen", "127.0.0.1:0", "--listen", f"unix:{socket_path}")
    untrusted = Pki(tmp_path / "other").client
    assert not answers(server.address, Tls(ca=pki.ca))
    assert not answers(server.address, Tls(ca=pki.ca, cert=untrusted.cert, key=untrusted.key))
    assert answers(server.address, pki.client)
    assert answers(server.addresses[1], None)
    assert answers(server.addresses[1], pki.client)
    async with AsyncClient(server.address, tls=pki.client) as client:
        assert len((await client.snapshot()).gpus) == 4

    options = ["--tls-ca", pki.ca, "--tls-cert", pki.client.cert, "--tls-key", pki.client.key]
    assert "H100" in run("show", "--server", server.address, *options).stdout
    assert refused("show", "--server", server.address, *options[:2], status=3).startswith("Cannot")


def test_both_ends_reload_new_files_and_open_streams_continue(serve, pki, tmp_path):
    server = serve(*pki.mutual)
    old = Tls(**{name: tmp_path / name for name in ("ca", "cert", "key")})
    for name in ("ca", "cert", "key"):
        getattr(old, name).write_bytes(getattr(pki.client, name).read_bytes())
    with Client(server.address, tls=pki.client) as client:
        stream = client.watch(interval=0.1, on_disconnect=pytest.fail)
        next(stream)
        client.config()

        Pki(pki.directory)
        assert answers(server.address, pki.client)
        assert not answers(server.address, old)
        now = client.snapshot(max_age=0).sequence
        first(stream, lambda snapshot: snapshot.sequence > now)
        stream.close()

        server.stop()
        serve(*pki.mutual, "--listen", server.address)
        assert eventually(client.config).server.listen_addresses == [server.address]


async def test_the_async_client_reloads_new_files(serve, pki):
    server = serve(*pki.mutual)
    async with AsyncClient(server.address, tls=pki.client) as client:
        for _ in range(3):
            await client.config()
            server.stop()
            Pki(pki.directory)
            server = serve(*pki.mutual, "--listen", server.address)
        assert len((await client.snapshot()).gpus) == 4


async def test_files_are_read_only_for_new_connections_and_off_the_loop(serve, pki, monkeypatch):
    address, readers, read_file = serve(*pki.mutual).address, [], pem.read_file
    with Client(address, tls=pki.client) as sync:
        async with AsyncClient(address, tls=pki.client) as aio:
            monkeypatch.setattr(
                pem, "read_file", lambda p: readers.append(threading.get_ident()) or read_file(p)
            )
            for _ in range(100):
                await aio.snapshot(fields="index")
            assert len(readers) == 3
            assert threading.get_ident() not in readers
            for _ in range(100):
                sync.snapshot(fields="index")
            assert len(readers) == 6


def test_a_client_without_an_address_takes_tls_from_the_environment(serve, pki, monkeypatch):
    plain, secure = serve().address, serve(*pki.mutual).address
    monkeypatch.setenv("GPUSTAT_SERVER", secure)
    with Client() as client, pytest.raises(GpuStatsError, match="may need TLS, and a client cert"):
        client.snapshot()
    monkeypatch.setenv("GPUSTAT_TLS_CA", str(pki.ca))
    with Client() as client, pytest.raises(GpuStatsError, match="may need a client certificate"):
        client.snapshot()
    monkeypatch.setenv("GPUSTAT_TLS_CERT", str(pki.client.cert))
    monkeypatch.setenv("GPUSTAT_TLS_KEY", str(pki.client.key))
    assert answers(None, None)
    assert answers(plain, None)
    with Client(plain, tls=pki.client) as client, pytest.raises(GpuStatsError, match="not use TLS"):
        client.snapshot()
    with Fleet(timeout=TIMEOUT_SECONDS) as fleet:
        assert [node.status for node in fleet.nodes] == ["live"]


def test_the_script_makes_certificates_for_a_lab(serve, tmp_path):
    script, made = Path(__file__).parents[2] / "deploy/make-certificates.sh", tmp_path / "a lab"
    subprocess.run([script, made, "node1"], check=True)
    before = {path: path.read_bytes() for path in made.iterdir()}
    subprocess.run([script, made, "node1", "127.0.0.2"], check=True)
    assert before == {path: path.read_bytes() for path in before}
    assert {path.stat().st_mode & 0o777 for path in made.glob("*.key")} == {0o600}

    def start(node, host):
        files = ("--tls-cert", made / f"{node}.pem", "--tls-key", made / f"{node}.key")
        return serve(*files, "--tls-client-ca", made / "ca.pem", "--listen-read-only", f"{host}:0")

    one, two = start("node1", "127.0.0.1"), start("127.0.0.2", "127.0.0.2")
    files = {"ca": made / "ca.pem", "cert": made / "client.pem", "key": made / "client.key"}
    assert answers(one.read_only_address, Tls(**files, server_name="node1"))
    assert not answers(one.read_only_address, Tls(**files, server_name="node2"))
    assert not answers(one.read_only_address, Tls(ca=files["ca"]))
    variables = {f"GPUSTAT_TLS_{name.upper()}": str(path) for name, path in files.items()}
    shown = run("show", "--server", f"{one.address},{two.read_only_address}", **variables)
    assert shown.stdout.count("4 of 4 free") == 2
    for name in ("node1:50051", "a b", "../x", "ca", ""):
        result = subprocess.run([script, made, name], capture_output=True, text=True)
        assert (result.returncode, "cannot name a node" in result.stderr) == (2, True)


def test_a_half_replaced_pair_leaves_the_old_one_in_use(serve, pki, tmp_path):
    server = serve(*pki.one_way)
    new = Pki(tmp_path / "new")
    pki.cert.write_bytes(new.cert.read_bytes())
    assert answers(server.address, Tls(ca=pki.ca))
    assert answers(server.address, Tls(ca=pki.ca))
    assert server.log.count("is not the key of") == 1
    pki.key.write_bytes(new.key.read_bytes())
    assert answers(server.address, Tls(ca=new.ca))


def test_pem_files_from_windows_editors_work(serve, pki):
    for path in pki.directory.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert answers(serve(*pki.mutual).address, pki.client)


def encrypted(text):
    key = serialization.load_pem_private_key(text, None)
    secret = serialization.BestAvailableEncryption(b"secret")
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, secret)


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("cert", Path.unlink, "No such file"),
        ("cert", lambda p: p.write_bytes(b""), "holds no PEM certificate"),
        ("cert", lambda p: p.write_bytes(ssl.PEM_cert_to_DER_cert(p.read_text())), "is not PEM"),
        ("ca", lambda p: p.write_bytes(p.read_bytes()[:200]), "holds no PEM certificate"),
        ("ca", lambda p: p.write_bytes(b"x" * (9 << 20)), "limit of 8 MiB"),
        ("key", lambda p: p.write_text("hello"), "holds no PEM private key"),
        ("key", lambda p: p.write_bytes(encrypted(p.read_bytes())), "is encrypted"),
        ("key", lambda p: p.with_name("client.key").replace(p), "is not the key of"),
        ("key", lambda p: (p.unlink(), os.mkfifo(p)), "not a regular file"),
    ],
)
def test_an_invalid_file_is_refused_with_its_path(pki, name, corrupt, message):
    corrupt(getattr(pki, name))
    with pytest.raises(StartError) as caught:
        ListenerSecurity(pki.cert, pki.key, pki.ca)
    assert message in str(caught.value)
    assert str(getattr(pki, name)) in str(caught.value)


def test_the_command_reports_an_invalid_file_in_one_line(pki):
    pki.key.write_text("hello")
    line = refused("serve", "--simulate", "--listen", "127.0.0.1:0", *pki.mutual)
    assert line == f"{pki.key} holds no PEM private key, or a damaged one."


def test_tls_options_that_would_do_nothing_are_refused(pki, socket_path):
    local = ["serve", "--listen", f"unix:{socket_path}"]
    assert "go together" in refused(*local, "--tls-cert", pki.cert)
    assert "needs --tls-cert" in refused(*local, "--tls-client-ca", pki.ca)
    assert "only Unix sockets" in refused(*local, *pki.mutual)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_other_addresses_need_mutual_tls_or_insecure(pki, caplog, host):
    # This test calls the rule directly, because no test may listen on these addresses.
    endpoints = [TcpAddress("127.0.0.1", 1), TcpAddress(host, 1)]
    for unsafe in (ListenerSecurity(), ListenerSecurity(pki.cert, pki.key)):
        unsafe.check(endpoints[:1])
        with pytest.raises(StartError, match="not a loopback address"):
            unsafe.check(endpoints)
    ListenerSecurity(pki.cert, pki.key, pki.ca).check(endpoints)
    assert not caplog.records
    ListenerSecurity(insecure=True).check(endpoints)
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


@pytest.mark.parametrize(
    "options",
    [
        ("serve", "--simulate", "--listen", "192.0.2.1:0"),
        ("serve", "--simulate", "--listen", "127.0.0.1:0", "--http", "0.0.0.0:0"),
        ("serve", "--simulate", "--listen", "127.0.0.1:0", "--listen-read-only", "0.0.0.0:0"),
        ("web", "--server", "127.0.0.1:0", "--listen", "0.0.0.0:0"),
    ],
    ids=["gRPC", "HTTP", "read-only", "web"],
)
def test_the_command_refuses_an_unsafe_address_before_binding(tmp_path, options):
    out, err = tmp_path / "out", tmp_path / "err"
    patch = patches.forbid_tcp_bind
    process = launch(options, env=environment(), stdout=out, stderr=err, patch=patch)
    assert (process.wait(TIMEOUT_SECONDS), out.read_text()) == (2, ""), err.read_text()
    (line,) = err.read_text().splitlines()
    assert line.startswith(f"gpustat-svc: {options[-1]} is not a loopback address.")
    assert "--insecure" in line
