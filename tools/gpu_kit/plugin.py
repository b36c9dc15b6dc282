"""Has pytest list its tests for the runner, and then run those that the runner names."""

from __future__ import annotations

import faulthandler
import os
from multiprocessing.connection import Connection

import pytest

from .report import Result
from .workers import CHANNEL, Test


def _context_is_usable() -> bool:
    """After a kernel's fault, every call of the process fails."""
    from tensmith import ResourceError, compile, parse

    identity = parse("func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x }")
    try:
        compile(identity, device="cuda").driver.synchronize()
    except ResourceError:
        return False
    return True


class Server:
    def __init__(self) -> None:
        self.runner = Connection(int(os.environ.pop(CHANNEL)))
        os.set_inheritable(self.runner.fileno(), False)
        self.log = os.dup(2)  # pytest redirects that one while a test runs
        self.reports: list[pytest.TestReport] = []
        self.broken: list[Result] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.broken.append(Result(report.nodeid, "not collected", 0, report.longreprtext))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in session.items}
        tests = [Test(name, bool(x.get_closest_marker("alone"))) for name, x in items.items()]
        self.runner.send((tests, self.broken))
        while True:
            try:
                name, limit = self.runner.recv()
            except EOFError:
                return True
            # This needs no GIL, and ends the process even if the runner is gone.
            faulthandler.dump_traceback_later(limit, exit=True, file=self.log)
            result = self.run(items[name])
            is_usable = result.outcome == "passed" or _context_is_usable()
            faulthandler.cancel_dump_traceback_later()
            self.runner.send((result, is_usable))

    def run(self, item: pytest.Item) -> Result:
        self.reports.clear()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        faults = [report for report in self.reports if not report.passed]
        return Result(
            item.nodeid,
            faults[0].outcome if faults else "passed",
            sum(report.duration for report in self.reports),
            "\n".join(report.longreprtext for report in faults),
            dict(item.user_properties),
        )


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Server())
