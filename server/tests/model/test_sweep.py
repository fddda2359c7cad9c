"""Every architecture equals transformers when it is shrunk, or is refused from its config."""

import re
import warnings

import pytest
import transformers
from packaging.version import Version

import sweep

pytestmark = pytest.mark.parity

DOCUMENTED_RELEASE = Version(re.search(r"transformers (\S+) has", sweep.DOCS.read_text())[1])
IS_DOCUMENTED_RELEASE = Version(transformers.__version__) == DOCUMENTED_RELEASE
IS_OLDER_RELEASE = Version(transformers.__version__) < DOCUMENTED_RELEASE
# These store experts in a list, under other names, stacked and transposed, split a tensor, or wrap a model.
QUICK = ("glm4_moe", "minimax_m2", "granitemoe", "qwen3_vl_moe", "param2moe", "qwen2_5_vl", "mistral3")
# These keep a multimodal class, norm each expert, and have other scans, streams, indexers or positions.
QUICK += ("muse_glimmer", "ergo", "jamba", "kimi_linear", "hy_v4", "glm_moe_dsa", "blenderbot-small")
QUICK += ("gemma3n_text",)  # its MLP takes statistics over all its channels, and so cannot be split


@pytest.mark.sweep
@pytest.mark.parametrize(
    "model_type",
    [pytest.param(each, marks=() if each in QUICK else pytest.mark.release) for each in sweep.model_types()],
)
def test_an_architecture_equals_transformers_or_is_refused(model_type):
    outcome, documented = sweep.check_type(model_type), sweep.documented().get(model_type)
    if outcome.detail.startswith("ModuleNotFoundError"):
        pytest.skip(outcome.detail)
    if IS_DOCUMENTED_RELEASE:
        assert outcome.verdict == documented, outcome.detail
    elif outcome.verdict != documented:
        # An older release may lack what a family needs, but a newer one must not lose it.
        assert IS_OLDER_RELEASE or outcome.verdict != "refused" or documented in (None, "not run"), (
            outcome.detail
        )
        warnings.warn(
            f"{model_type} was {documented or 'unknown'}, and is now {' '.join(outcome)}", stacklevel=1
        )


@pytest.mark.release
@pytest.mark.parametrize("model_type", [name for name, each in sweep.documented().items() if each == "paged"])
def test_it_is_the_same_in_the_cpus_default_mode(model_type):
    if not IS_DOCUMENTED_RELEASE:
        pytest.skip("the list is for another release")
    assert sweep.check_type(model_type, disable_custom_kernels=False, execution=None).verdict == "paged"
