"""Which of the files beside a kernel log are its rotated ones."""

import pytest

from gpustat_svc.agent.health.rotated_logs import rotated_files


@pytest.mark.parametrize(
    ("name", "is_rotated"),
    [
        ("kern.log.0", True),
        ("kern.log.12", True),
        ("kern.1.log", True),
        ("kern.log.old", True),
        ("kern.log_20261227", True),
        ("kern.log.2026-12-27", True),
        ("kern.log-20261227-1798329600", True),
        ("kern.log.2.gz", False),
        ("kern-2.log", False),
        ("kern.log.bak", False),
        ("other.log.1", False),
    ],
)
def test_a_rotated_file_is_known_by_its_name(tmp_path, name, is_rotated):
    (tmp_path / name).write_text("line\n")
    assert bool(rotated_files(tmp_path / "kern.log", 100, None)) == is_rotated


@pytest.mark.parametrize(("limit", "starts"), [(10, []), (15, [25]), (40, [0])])
def test_the_limit_on_size_includes_the_log_itself(tmp_path, limit, starts):
    (tmp_path / "kern.log.1").write_text("x" * 30)
    (log := tmp_path / "kern.log").write_text("x" * 10)
    assert [file.start for file in rotated_files(log, limit, None)] == starts
