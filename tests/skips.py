"""`pytest --forbid-skips`: a test or a module that is skipped fails, unless its reason is listed here."""

import pytest

# The reason that a test gives, and why no installation can remove it.
ALLOWED = {
    "set RPE_JAX_DATA_DIR to run the tests on the full data sets": "CI contacts no data host",
    "this user can read every file": "root ignores a file's permissions",
}


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail on a skip that tests/skips.py does not allow")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    fail_if_skipped(report, item.config)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    report = yield
    fail_if_skipped(report, collector.config)
    return report


def fail_if_skipped(report, config):
    """Turn the report of a skip that is not allowed into that of a failure."""
    expected_failure = hasattr(report, "wasxfail")
    if not config.getoption("--forbid-skips") or not report.skipped or expected_failure:
        return
    _, _, message = report.longrepr
    reason = message.removeprefix("Skipped: ")
    if reason not in ALLOWED:
        report.outcome = "failed"
        report.longrepr = f"Skipped for a reason that tests/skips.py does not allow: {reason}"
