"""A run in CI cannot pass by leaving out the parity tests, or the browser's."""

import os
import re
import subprocess
import sys

import pytest
from helpers import ROOT

SUITE = """
import pytest

@pytest.fixture
def media(): pytest.skip("the real media are not here")

@pytest.mark.skipif(True, reason="Chromium is not on PATH")
def test_marked(): pass

@pytest.mark.parametrize("case", [])
def test_without_cases(case): pass

def test_with_a_fixture(media): pass
def test_in_its_body(): pytest.skip("no compiler")
def test_on_a_card(): pytest.skip("there is no GPU")
"""


@pytest.mark.parametrize(
    ("ci", "status", "counts"),
    [("", 0, {"6 skipped"}), ("true", 1, {"1 skipped", "1 failed", "4 errors"})],
)
def test_a_skip_fails_only_in_ci(tmp_path, ci, status, counts):
    (tmp_path / "test_some.py").write_text(SUITE)
    (tmp_path / "test_whole_file.py").write_text("import pytest\npytest.importorskip('absent')")
    own = {"PYTHONPATH": str(ROOT / "tests/support"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-rs", "-pci_skips", "--continue-on-collection-errors"],
        cwd=tmp_path,
        env=os.environ | own | {"CI": ci},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status
    assert set(re.findall(r"\d+ [a-z]+", done.stdout.splitlines()[-1])) == counts
    assert "Chromium is not on PATH" in done.stdout
