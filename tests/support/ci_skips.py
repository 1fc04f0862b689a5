"""In CI a test that skips fails, unless its reason names what CI cannot have."""

import os
import re

import pytest

EXCUSES = re.compile("no GPU|this platform")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_if_unexcused((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_if_unexcused((yield))


def _failed_if_unexcused(report):
    # An expected failure counts as skipped too, but has a traceback in place of this tuple.
    if os.environ.get("CI") and report.skipped and isinstance(report.longrepr, tuple):
        *_, reason = report.longrepr
        if not EXCUSES.search(reason):
            report.outcome = "failed"
            report.longrepr = f"{reason}. In CI a skip's reason must match '{EXCUSES.pattern}'"
    return report
