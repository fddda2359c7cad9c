import os

import pytest

import gaudi
from tgi_server.platforms.hpu import driver


@pytest.mark.parametrize(
    ("version", "software", "verdict"),
    [
        ("1.24.1-0a1b2c3", "1.24.1.482", "pass"),
        ("1.24.0", "1.24.1", "pass"),
        ("1.16.0-526", "1.24.1", "warn"),
        ("1.25.0", "1.24.1", "warn"),
        (None, "1.24.1", "warn"),
        ("1.24.1", None, "warn"),
        ("1.15.3-5", "1.24.1", "fail"),
        ("1.9.0", "1.24.1", "fail"),
    ],
)
def test_only_a_driver_below_the_minimum_fails(version, software, verdict):
    finding = driver.check_version(version, software)
    assert finding.verdict == verdict
    assert bool(finding.fix) == (verdict != "pass")


@pytest.mark.parametrize(
    ("from_hl_smi", "from_kernel", "expected"),
    [
        ("1.22.0-5f8fa9f\n1.22.0-5f8fa9f", "1.21.0\n", "1.22.0-5f8fa9f"),
        ("", "1.21.0-abc\n", "1.21.0-abc"),
        ("N/A", None, None),
    ],
)
def test_the_version_comes_from_hl_smi_or_the_kernel(
    monkeypatch, tmp_path, from_hl_smi, from_kernel, expected
):
    for name, value in gaudi.environment(driver=from_hl_smi).items():
        monkeypatch.setenv(name, value)
    if from_kernel:
        (tmp_path / "version").write_text(from_kernel)
    assert driver.read_version(tmp_path) == expected


def test_a_missing_hl_smi_is_no_error(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert driver.read_version(tmp_path) is None


@pytest.mark.parametrize(
    ("inaccessible", "verdict"),
    [((), "pass"), (("accel1",), "warn"), (("accel_controlD0",), "warn"), (("accel0", "accel1"), "fail")],
)
def test_the_device_file_check_fails_only_when_no_card_is_accessible(
    monkeypatch, tmp_path, inaccessible, verdict
):
    assert driver.check_device_files(tmp_path).verdict == "warn"
    for name in ("accel0", "accel1", "accel_controlD0", "accel_controlD1"):
        (tmp_path / name).touch()
    # chmod would have no effect when the tests run as root.
    monkeypatch.setattr(os, "access", lambda path, mode: path.name not in inaccessible)
    finding = driver.check_device_files(tmp_path)
    assert finding.verdict == verdict
    assert all(name in finding.detail for name in inaccessible)
