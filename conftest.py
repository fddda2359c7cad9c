import gc
import os
import signal
import uuid

import pytest
from hypothesis import settings

from tgi_server.utils.garbage_collector import collect_rarely

pytest_plugins = ["pytester", "resume", "run_alone"]

# As in the engine, and before torch is imported: references run beside servers, on the same cores.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    os.environ.setdefault("OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // int(workers), 1)))

# A shell's background job ignores SIGINT, and the programs that tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_SESSION_SERVERS = {"smollm", "gpt2", "long_smollm"}  # fixtures of integration-tests/conftest.py


@pytest.fixture(scope="module")
def three_threads():
    """For the kernels' own tests, however few cores there are."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def pytest_addoption(parser):
    parser.addoption("--servers", action="store_true", help="also run the tests marked `servers`")
    parser.addoption("--release", action="store_true", help="run every test, with those marked `release`")
    parser.addoption(
        "--accelerator",
        choices=["auto", "stand-in", "cpu"],
        help="also run the tests marked `accelerator`: on a Gaudi card or a GPU, or on a substitute",
    )
    parser.addoption("--update-snapshots", action="store_true", help="record the release table's replies")


def pytest_configure(config):
    from resume import CONDITIONS  # pytest must be the first to import a plugin

    # This checkout says nothing of an image or of other docs, and a snapshot needs its test to run.
    is_elsewhere = os.environ.get("DOCKER_IMAGE") or os.environ.get("DOCS_ROOT")
    starts_anew = is_elsewhere or config.getoption("--update-snapshots")
    config.stash[CONDITIONS] = uuid.uuid4() if starts_anew else config.getoption("--accelerator")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the collector away from the imports' million objects, which it would search again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        collect_rarely()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    if config.getoption("loadgroup", False):
        _group_for_workers(items)
    if config.getoption("--release"):
        _deselect(config, items, {"quick_form"})
    else:
        unasked = {mark for mark in ("servers", "accelerator") if not config.getoption(f"--{mark}")}
        _deselect(config, items, {"release", *unasked})


def _group_for_workers(items):
    """Keeps each file on one worker, and all files that use the session's servers, so each starts once."""
    sharing = {item.path for item in items if _SESSION_SERVERS.intersection(item.fixturenames)}
    for item in items:
        item.add_marker(pytest.mark.xdist_group("shared" if item.path in sharing else item.path.stem))


def _deselect(config, items, marks):
    selected, deselected = [], []
    for item in items:
        is_left_out = any(mark.name in marks for mark in item.iter_markers())
        (deselected if is_left_out else selected).append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected
