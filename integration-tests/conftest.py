import signal

import pytest

from harness import GPT2, SMALL_LIMITS, SMOLLM, launch
from server_client import LONG_LIMITS

pytest.register_assert_rewrite("parallel_checks", "soak")


@pytest.fixture(scope="session")
def smollm():
    with launch(SMOLLM, *SMALL_LIMITS) as server:
        yield server


@pytest.fixture(scope="session")
def long_smollm():
    with launch(SMOLLM, *LONG_LIMITS) as server:
        yield server


@pytest.fixture(scope="session")
def gpt2():
    with launch(GPT2, *SMALL_LIMITS) as server:
        yield server


@pytest.fixture
def default_hangup():
    """A server inherits what this process does on SIGHUP, and the tests may run under nohup."""
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous)
