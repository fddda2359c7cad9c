import pytest

from harness import GPT2, SMALL_LIMITS, SMOLLM, launch

pytest.register_assert_rewrite("mesh_checks", "soak")


@pytest.fixture(scope="session")
def smollm():
    with launch(SMOLLM, *SMALL_LIMITS) as server:
        yield server


@pytest.fixture(scope="session")
def roomy():
    """With room for the prompts that tools and schemas make."""
    limits = ("--max-input-tokens", "512", "--max-total-tokens", "640", "--max-batch-size", "16")
    with launch(SMOLLM, "--dtype", "float32", "--max-batch-total-tokens", "8192", *limits) as server:
        yield server


@pytest.fixture(scope="session")
def gpt2():
    with launch(GPT2, *SMALL_LIMITS) as server:
        yield server
