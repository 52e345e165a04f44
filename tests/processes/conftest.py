import pytest

pytest.register_assert_rewrite("browser", "pytorch", "readme", "rig", "strict_gpu", "training")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("no_skips") and reporter.stats.get("skipped"):
        reporter.write_line("\nA test was skipped, which --no-skips counts as a failure.")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
