"""Servers that run in this process on the fake device. Each test file gets its own, which is cheap."""

import pytest

from fake_model import SLOW_STEP_SECONDS
from in_process_server import serve
from references import SMOLLM
from server_client import LONG_LIMITS, SMALL_LIMITS


@pytest.fixture(scope="module")
def server():
    with serve(SMOLLM, *SMALL_LIMITS) as server:
        yield server


@pytest.fixture(scope="module")
def long_server():
    """A server with room for the prompts that tools and schemas make."""
    with serve(SMOLLM, *LONG_LIMITS) as server:
        yield server


@pytest.fixture
def slow_steps(server):
    """Slows the device down, so that a test can act while a long request runs."""
    server.executor.step_seconds = SLOW_STEP_SECONDS
    yield
    server.executor.step_seconds = 0
