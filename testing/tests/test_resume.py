"""The plugins that resume a run and keep a test alone, on small suites in a repository of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

import resume

pytestmark = pytest.mark.usefixtures("repository")

PLUGINS = "-p", "resume", "-p", "run_alone", "-p", "no:unraisableexception"  # it searches the whole heap
XDIST = "-p", "xdist.plugin", "--numprocesses", "2", "--dist", "loadfile"
# Each test notes that it ran. A file in the ignored folder decides what it then does.
HELPER = """
import os, pathlib, time, pytest

def act(name):
    with open("ignored/ran", "a") as log:
        print(name, file=log)
    order = pathlib.Path("ignored", name)
    exec(order.read_text() if order.exists() else "")
"""
FIRST = """
import pytest
from helper import act

@pytest.fixture(scope="module", autouse=True)
def shared():
    yield
    act("teardown")

def test_a(): act("a")
def test_b(): act("b")
def test_c(): act("c")
"""
SECOND = """
from helper import act
PAGE = "page.md"
def test_d(): act("d")
"""


@pytest.fixture
def repository(pytester, monkeypatch):
    pytester.makepyfile(helper=HELPER, test_first=FIRST, test_second=SECOND, product="")
    pytester.makefile(".md", page="", other="")
    (pytester.path / ".gitignore").write_text("ignored/\n__pycache__/\nstdout\nstderr\n")
    pytester.mkdir("ignored")
    subprocess.run(["git", "init", "--quiet"], check=True)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(resume.__file__).parent))
    monkeypatch.setattr(resume, "_SEARCH_PATH", [str(pytester.path / "ignored")])


@pytest.fixture
def run(pytester):
    """Returns the function that runs the suite. Its result has the names of the tests that it ran."""

    def run(*arguments, in_process=True, **orders):
        for path in Path("ignored").glob("[a-z]*"):
            path.unlink()
        for name, order in {"ran": "", **orders}.items():
            Path("ignored", name).write_text(order)
        arguments = *PLUGINS, "--resume", "-W", "ignore", *arguments
        if in_process:
            result = pytester.runpytest_inprocess(*arguments)
        else:
            result = pytester.run(sys.executable, "-m", "pytest", *arguments)
        result.ran = "".join(sorted(set(Path("ignored/ran").read_text().split()) - {"teardown"}))
        return result

    return run


def test_a_rerun_runs_what_has_not_passed_and_sums_up_all_runs(run):
    first = run(b="assert False", c="pytest.skip('needs a card')")
    assert first.ret == 1
    first.stdout.fnmatch_lines(
        [
            "failed: test_first.py::test_b",
            "skipped: 1 in test_first.py: needs a card",
            "2 passed, 1 failed, 1 skipped, 0 not yet run",
        ]
    )
    second = run()
    assert (second.ran, second.ret) == ("bc", 0)
    second.stdout.fnmatch_lines(["4 passed, 0 failed, 0 skipped, 0 not yet run", "Runs: 2. Elapsed time: *"])
    second.stdout.fnmatch_lines(["failed in an earlier try: test_first.py::test_b"])
    third = run()
    assert (third.ran, third.ret) == ("", 0)
    assert run("--cache-clear").ran == "abcd"


def test_the_status_speaks_of_the_selected_tests(run):
    assert run("-k", "test_a").ret == 0
    assert run("-k", "nothing").ret == pytest.ExitCode.NO_TESTS_COLLECTED
    assert run(b="pytest.skip()").ret == 1
    assert run("--allow-skips", b="pytest.skip()").ret == 0
    assert run("--allow-skips", b="assert False").ret == 1


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("import missing", "failed: test_third.py"),
        ("import pytest; pytest.importorskip('missing')", "skipped: 1 in test_third.py: could not import*"),
    ],
)
def test_a_file_that_is_not_collected_counts(run, text, line):
    run()
    Path("test_third.py").write_text(text)
    result = run()
    assert result.ret == 1
    result.stdout.fnmatch_lines([line])


@pytest.mark.parametrize(
    ("changed", "rerun"),
    [
        ("product.py", "abcd"),
        ("new.json", "abcd"),
        ("test_first.py", "abc"),
        ("page.md", "d"),
        ("other.md", ""),
        ("ignored/_package-2.dist-info/METADATA", "abcd"),
    ],
)
def test_a_change_voids_the_results_that_depend_on_it(run, changed, rerun):
    run()
    Path(changed).parent.mkdir(exist_ok=True)
    with open(changed, "a") as file:
        file.write("Name: package\nVersion: 2\n" if "METADATA" in changed else "\n# changed")
    assert run().ran == rerun


def test_a_test_depends_on_the_tests_that_it_imports_and_on_their_pages(run):
    Path("test_first.py").write_text(FIRST + "from test_second import PAGE")
    run()
    for changed in ("test_second.py", "page.md"):
        Path(changed).write_text(Path(changed).read_text() + "\n")
        assert run().ran == "abcd"


def test_nothing_counts_that_ran_on_a_change_which_was_then_undone(run):
    write = "pathlib.Path('product.py').write_text({!r})".format
    result = run(b=write("changed = True"), c=write(""))
    assert result.ret == 1
    result.stdout.fnmatch_lines(["Files have changed during this run*"])
    assert run().ran == "bcd"


def test_a_shared_fixture_that_fails_at_its_end_voids_its_files_results(run):
    run(teardown="assert False")
    assert run().ran == "abc"


def test_no_test_starts_once_the_time_is_spent(run, monkeypatch):
    monkeypatch.setattr(resume.time, "time", resume.time.time)  # the order below replaces it
    result = run("--time-budget", "30", b="time.time = lambda now=time.time: now() + 1800")
    assert (result.ran, result.ret) == ("ab", 1)
    assert "teardown" in Path("ignored/ran").read_text()
    result.stdout.fnmatch_lines(
        [
            "not yet run: 1 in test_second.py",
            "2 passed, 0 failed, 0 skipped, 2 not*",
            "*Elapsed time: 0:30:0*",
        ]
    )
    assert run("--time-budget", "0").ran == ""
    assert run().ran == "cd"


def test_results_outlast_a_kill_and_a_line_that_was_cut_short(run):
    assert run(in_process=False, c="os.kill(os.getpid(), 9)").ret == -9
    with open(".pytest_cache/d/resume/results.jsonl", "a") as file:
        file.write('\n{"test": "test_fi')
    result = run(in_process=False)
    assert (result.ran, result.ret) == ("cd", 0)


@pytest.mark.servers
def test_workers_resume_also_after_a_crash_and_keep_to_the_budget(run):
    def on_workers(*arguments, **orders):
        return run(*XDIST, *arguments, in_process=False, **orders)

    first = on_workers("-k", "not test_d", b="order.unlink(); os._exit(1)", c="assert False")
    first.stdout.fnmatch_lines(["failed in an earlier try: *test_b", "2 passed, 1 failed, 0 skipped, 0 not*"])
    on_workers("--time-budget", "0").stdout.fnmatch_lines(["2 passed, 1 failed, 0 skipped, 1 not yet run"])
    last = on_workers()
    assert (last.ran, last.ret) == ("cd", 0)


@pytest.mark.servers
def test_other_workers_wait_for_a_test_that_runs_alone(run):
    Path("test_second.py").write_text(SECOND.replace("def", "import pytest\n@pytest.mark.alone\ndef"))
    busy = "busy = pathlib.Path('ignored/busy'); busy.touch(); time.sleep(0.2); busy.unlink()"
    watch = "for _ in range(30): time.sleep(0.01); assert not os.path.exists('ignored/busy')"
    assert run(*XDIST, in_process=False, a=busy, b=busy, c=busy, d=watch).ret == 0
