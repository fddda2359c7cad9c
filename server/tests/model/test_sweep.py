"""Every architecture equals transformers when it is shrunk, or is refused from its config."""

import warnings

import pytest
import transformers

import sweep

pytestmark = pytest.mark.parity

IS_DOCUMENTED_RELEASE = f"transformers {transformers.__version__} " in sweep.DOCS.read_text()
# These store experts in a list, under other names, stacked and transposed, split a tensor, or wrap a model.
QUICK = ("glm4_moe", "minimax_m2", "granitemoe", "qwen3_vl_moe", "param2moe", "qwen2_5_vl", "mistral3")


@pytest.mark.sweep
@pytest.mark.parametrize(
    "model_type",
    [pytest.param(each, marks=() if each in QUICK else pytest.mark.release) for each in sweep.model_types()],
)
def test_an_architecture_equals_transformers_or_is_refused(model_type):
    outcome, documented = sweep.check_type(model_type), sweep.documented().get(model_type)
    if IS_DOCUMENTED_RELEASE:
        assert outcome.verdict == documented, outcome.detail
    elif outcome.verdict != documented:
        warnings.warn(
            f"{model_type} was {documented or 'unknown'}, and is now {' '.join(outcome)}", stacklevel=1
        )


@pytest.mark.release
@pytest.mark.parametrize("model_type", [name for name, each in sweep.documented().items() if each == "paged"])
def test_it_is_the_same_in_the_cpus_default_mode(model_type):
    if not IS_DOCUMENTED_RELEASE:
        pytest.skip("the list is for another release")
    assert sweep.check_type(model_type, disable_custom_kernels=False, execution=None).verdict == "paged"


@pytest.mark.release
@pytest.mark.parametrize(
    "model_type", [name for name, each in sweep.documented().items() if each == "refused"]
)
def test_a_refused_one_is_not_wrong_when_its_config_calls_it_a_decoder(tmp_path, model_type):
    settings = {"is_decoder": True, "is_encoder_decoder": False}
    sweep.check(lambda: transformers.AutoConfig.for_model(model_type, **settings), tmp_path)
