"""The rules for lists of servers, and for hosts files."""

import pytest

from gpustat_svc._base.servers import parse_servers

HOSTS = "# The lab\nnode1\n\n  node2:7000  # Upstairs\nNODE1:50051\n::1\nunix:/run/a.sock#Here\n"
EXPECTED = ["node1:50051", "node2:7000", "[::1]:50051", "unix:/run/a.sock"]


def parsed(text):
    return list(map(str, parse_servers(text)))


@pytest.mark.parametrize(
    ("text", "addresses"),
    [
        ("a, b:1 ,,A,", ["a:50051", "b:1"]),
        ("10.0.0.1,[::1],[::1]:2", ["10.0.0.1:50051", "[::1]:50051", "[::1]:2"]),
        ("unix:/a,unix:/b", ["unix:/a", "unix:/b"]),
        ("a:1,unix:/my dir/a.sock,c", ["a:1", "unix:/my dir/a.sock", "c:50051"]),
    ],
)
def test_a_list_is_split_at_its_commas(text, addresses):
    assert parsed(text) == addresses


@pytest.mark.parametrize(
    "data",
    [
        HOSTS.encode(),
        HOSTS.encode("utf-8-sig"),
        HOSTS.replace("\n", "\r\n").encode(),
        HOSTS.replace("\n", "\r").encode(),
        HOSTS.replace("  ", "\t").rstrip().encode(),
        HOSTS.replace("Upstairs", "Büro").encode("latin-1"),
    ],
    ids=["plain", "BOM", "CRLF", "CR", "tabs", "Latin-1"],
)
def test_a_hosts_file_is_read_however_it_was_saved(tmp_path, data):
    (path := tmp_path / "hosts").write_bytes(data)
    assert parsed(f"@{path},node2:7000") == EXPECTED


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\r\n\r\nb c\r\n", "hosts, line 3: 'b c' is not an address"),
        (b"a\n# b\nc:99999", "hosts, line 3: 'c:99999' is not an address"),
        (b"@hosts", "hosts, line 1: '@hosts' is not an address"),
        (b"50051", "hosts, line 1: '50051' is not an address"),
        (b"# Nothing yet\n", "hosts names no server"),
        (HOSTS.encode("utf-16"), "hosts is UTF-16"),
        (b"a\n" * 600_000, "over the limit of 1 MiB"),
        (b"".join(b"n%d\n" % n for n in range(5001)), "5,001 servers; the limit is 5,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_hosts_file_is_refused_with_the_cause(tmp_path, data, message):
    (path := tmp_path / "hosts").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        parse_servers(f"@{path}")


@pytest.mark.parametrize(
    ("text", "message"),
    [(" , ", "names no server"), ("@", "must follow @"), ("@/", "Cannot read /: Is a directory")],
)
def test_a_list_without_a_server_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        parse_servers(text)
