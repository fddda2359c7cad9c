"""A pytest plugin that lets a long suite run in parts: with --resume, what has passed is not run again.

Each result is appended to a file in pytest's cache as its test ends, under a hash of the test's inputs.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import math
import re
import subprocess
import sys
import time
from collections import Counter, defaultdict
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import pytest

# Whatever else decides the results, which a conftest.py may store when it is configured.
CONDITIONS = pytest.StashKey[object]()
PASSED, FAILED, SKIPPED, NOT_RUN = "passed", "failed", "skipped", "not yet run"

_OUT_OF_TIME = "the time budget is spent"
_IMPORT = re.compile(r"^\s*(?:from|import) (\w+)", re.MULTILINE)
_PAGE_NAME = re.compile(r'"([\w*/-]+\.md)"')
_SEARCH_PATH = list(sys.path)  # before any test extends it


def pytest_addoption(parser):
    parser.addoption("--resume", action="store_true", help="leave out the tests that passed on this code")
    parser.addoption(
        "--time-budget",
        type=float,
        default=math.inf,
        metavar="MINUTES",
        help="with --resume, start no test after this long; 0 only prints the summary",
    )
    parser.addoption(
        "--allow-skips", action="store_true", help="with --resume, succeed despite skipped tests"
    )


def pytest_sessionstart(session):
    config = session.config
    if not config.getoption("--resume"):
        if config.getoption("--time-budget") != math.inf:
            raise pytest.UsageError("--time-budget needs --resume, which records how far the run got.")
    elif hasattr(config, "workerinput"):
        config.pluginmanager.register(Selector(**config.workerinput["resume"]))
    else:
        recorder = Recorder(config)
        config.pluginmanager.register(recorder)
        config.pluginmanager.register(recorder.selector)


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:20]


def installed_packages():
    found = importlib.metadata.distributions(path=_SEARCH_PATH)
    return sys.version, sorted({f"{each.name} {each.version}" for each in found})


class Inputs:
    """The files and packages that the results depend on, as they are now.

    Every file that git does not ignore counts for every test, but for test files and Markdown pages. Those
    count only for a test file that imports them or has their name in quotes, itself or in what it imports.
    """

    def __init__(self, root, conditions):
        command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        names = subprocess.check_output(command, cwd=root, text=True).split("\0")
        self._root = root
        paths = sorted({Path(name) for name in names if (root / name).is_file()})
        self._stamps = {path: self._stamp(path) for path in paths}
        self._contents = {path: (root / path).read_bytes() for path in paths}
        self._pages = [path for path in paths if path.suffix == ".md"]
        self._modules = {path: path.stem for path in paths if path.suffix == ".py"}
        self._common = [path for path in paths if not (path.suffix == ".md" or path.match("test_*.py"))]
        self._common_key = digest([self._hashes(self._common), installed_packages(), conditions])
        self._own = functools.cache(self._find_own)

    def key(self, test):
        return self._own(_file(test))[1]

    def have_changed(self, test):
        paths = (*self._common, *self._own(_file(test))[0])
        return any(self._stamp(path) != self._stamps[path] for path in paths)

    def _find_own(self, file):
        pending, found = (
            [path for path in self._modules if path == Path(file) or path.stem == "conftest"],
            set(),
        )
        while pending:
            found.add(path := pending.pop())
            text = self._contents[path].decode()
            found.update(
                page for name in _PAGE_NAME.findall(text) for page in self._pages if page.match(name)
            )
            imported = set(_IMPORT.findall(text))
            pending += [
                each for each, name in self._modules.items() if name in imported and each not in found
            ]
        return found, digest([self._common_key, self._hashes(sorted(found))])

    def _hashes(self, paths):
        return [(str(path), hashlib.sha256(self._contents[path]).digest()) for path in paths]

    def _stamp(self, path):
        with contextlib.suppress(FileNotFoundError):
            return (self._root / path).stat().st_ctime_ns


class Result(NamedTuple):
    test: str
    key: str
    outcome: str
    reason: str
    seconds: float
    run_started: float
    ended: float


class Selector:
    """Leaves out what has passed and keeps to the budget, in each process that runs tests."""

    def __init__(self, passed, deadline):
        self.passed, self.deadline, self.selected = passed, deadline, []

    @pytest.hookimpl(wrapper=True)  # after -k, -m and the conftest files have chosen
    def pytest_collection_modifyitems(self, config, items):
        yield
        self.selected, passed = [item.nodeid for item in items], set(self.passed)
        getattr(config, "workeroutput", {})["selected"] = self.selected
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if time.time() >= self.deadline:
            item.session.shouldstop = _OUT_OF_TIME
            pytest.skip(_OUT_OF_TIME)  # so that the fixtures are torn down, and their checks are reported


class Recorder:
    """Records and sums up the results, in the process that the user started."""

    def __init__(self, config):
        self._config, self._started = config, time.time()
        self._path = config.cache.mkdir("resume") / "results.jsonl"
        self._inputs = self._read_inputs()
        self._reports, self._passed_now, self._uncollected = defaultdict(list), defaultdict(list), {}
        self._is_stale, self._summary = False, []
        latest = {result.test: result.outcome for result in self._results(self._inputs)}
        passed = [test for test, outcome in latest.items() if outcome == PASSED]
        self.selector = Selector(passed, self._started + 60 * config.getoption("--time-budget"))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node):
        # A worker that replaces a crashed one must collect the same tests, so none reads the results itself.
        node.workerinput["resume"] = {"passed": self.selector.passed, "deadline": self.selector.deadline}

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        self.selector.selected = getattr(node, "workeroutput", {}).get("selected", self.selector.selected)

    def pytest_collectreport(self, report):
        if not report.passed:
            self._uncollected[report.nodeid] = _outcome([report])

    def pytest_runtest_logreport(self, report):
        test = report.nodeid
        self._reports[test].append(report)
        if report.failed and report.when in ("setup", "teardown"):
            # A shared fixture's last check speaks of every test that has used it.
            for earlier in self._passed_now.pop(_file(test), []):
                self._append(earlier, NOT_RUN, "", 0)
        if report.when in ("setup", "call"):  # the last is the teardown's, or xdist's report of a crash
            return
        reports = self._reports.pop(test)
        outcome, reason = _outcome(reports)
        if self._inputs.have_changed(test):
            if not self._is_stale:
                message = "\nFiles have changed during this run. Tests that depend on them will run again."
                self._config.get_terminal_writer().line(message, yellow=True)
            self._is_stale = True
        elif reason != _OUT_OF_TIME:
            self._append(test, outcome, reason, sum(each.duration for each in reports))
            if outcome == PASSED:
                self._passed_now[_file(test)].append(test)

    def pytest_sessionfinish(self, session, exitstatus):
        selected = set(self.selector.selected)
        if not selected or self._config.getoption("collectonly"):
            return
        results = [result for result in self._results(self._read_inputs()) if result.test in selected]
        outcomes = dict.fromkeys(self.selector.selected, (NOT_RUN, "")) | self._uncollected
        outcomes |= {result.test: (result.outcome, result.reason) for result in results}
        self._summary = list(_summarize(outcomes, results))
        allowed = {PASSED, SKIPPED} if self._config.getoption("--allow-skips") else {PASSED}
        if any(outcome not in allowed for outcome, _ in outcomes.values()):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        elif exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK

    def pytest_terminal_summary(self, terminalreporter):
        if self._summary:
            terminalreporter.section("all runs on this code")
            terminalreporter.line("\n".join(self._summary))

    def _read_inputs(self):
        return Inputs(self._config.rootpath, self._config.stash.get(CONDITIONS, None))

    def _append(self, test, outcome, reason, seconds):
        result = Result(test, self._inputs.key(test), outcome, reason, seconds, self._started, time.time())
        with self._path.open("a") as file:
            file.write("\n" + json.dumps(result._asdict()))  # it starts anew after a line that was cut short

    def _results(self, inputs):
        self._path.touch()
        for line in self._path.read_text().splitlines():
            with contextlib.suppress(json.JSONDecodeError):
                result = Result(**json.loads(line))
                if result.key == inputs.key(result.test):
                    yield result


def _file(test):
    return test.partition("::")[0]


def _outcome(reports):
    """Returns a test's outcome, and the reason if it was skipped."""
    if any(report.failed for report in reports):
        return FAILED, ""
    for report in reports:
        if report.skipped and not hasattr(report, "wasxfail"):
            return SKIPPED, report.longrepr[2].removeprefix("Skipped: ")
    return PASSED, ""


def _summarize(outcomes, results):
    ever_failed = {result.test for result in results if result.outcome == FAILED}
    for test, (outcome, _) in outcomes.items():
        if outcome == FAILED:
            yield f"failed: {test}"
        elif test in ever_failed:
            yield f"failed in an earlier try: {test}"
    by_file = Counter((*outcome, _file(test)) for test, outcome in outcomes.items())
    for (outcome, reason, file), count in sorted(by_file.items()):
        if outcome in (SKIPPED, NOT_RUN):
            yield f"{outcome}: {count} in {file}" + (f": {reason}" if reason else "")
    counts = Counter(outcome for outcome, _ in outcomes.values())
    yield ", ".join(f"{counts[outcome]} {outcome}" for outcome in (PASSED, FAILED, SKIPPED, NOT_RUN))
    runs = {result.run_started: result.ended - result.run_started for result in results}
    elapsed, in_tests = sum(runs.values()), sum(result.seconds for result in results)
    yield (
        f"Runs: {len(runs)}. Elapsed time: {timedelta(seconds=round(elapsed))}. "
        f"Time in tests, over all workers: {timedelta(seconds=round(in_tests))}."
    )
