import pytest

from harness import GPT2, SMALL_LIMITS, SMOLLM, launch


@pytest.fixture(scope="session")
def smollm():
    with launch(SMOLLM, *SMALL_LIMITS) as server:
        yield server


@pytest.fixture(scope="session")
def gpt2():
    with launch(GPT2, *SMALL_LIMITS) as server:
        yield server
