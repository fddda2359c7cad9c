import os

import pytest
from hypothesis import settings

# As in the engine, and before torch is imported: references run beside servers, on the same cores.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    os.environ.setdefault("OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // int(workers), 1)))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="module")
def three_threads():
    """For the kernels' own tests, however few cores there are."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def pytest_addoption(parser):
    parser.addoption("--release", action="store_true", help="also run the slow tests marked `release`")
    parser.addoption("--update-snapshots", action="store_true", help="record the release table's replies")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--release"):
        for item in items:
            if item.get_closest_marker("release"):
                item.add_marker(pytest.mark.skip(reason="needs --release"))
