"""A pytest plugin that leaves out the tests that passed in an earlier run, which NUMOE_PASSED_TESTS names a file for.

CI runs the suite without the optional libraries and then with them. The second run takes every test that did not pass
in the first, so it misses none, however a test or its module came to be skipped or not to be collected.
"""

import json
from pathlib import Path


class PassedTests:
    def __init__(self, path):
        self.path = Path(path)
        self.passed = set(json.loads(self.path.read_bytes())) if self.path.exists() else set()

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in self.passed])
        items[:] = [item for item in items if item.nodeid not in self.passed]

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            self.passed.add(report.nodeid)

    def pytest_sessionfinish(self, session):
        if not hasattr(session.config, "workerinput"):  # pytest-xdist's workers report to the process that writes.
            self.path.write_text(json.dumps(sorted(self.passed)))
