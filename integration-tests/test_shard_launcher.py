"""A shard started as TGI 3's launcher starts it, on a small FP8 checkpoint whose tokenizer adds BOS."""

import json
from pathlib import Path

import grpc
import pytest
from tokenizers import Tokenizer, processors

from byte_tokenizer import byte_tokenizer_json
from harness import local_only
from quantized_models import quantize
from references import Reference
from shard_driver import Entry, launch_shard

pytestmark = local_only

BOS = 256
# The launcher's default prefill budget is below this input limit.
LIMITS = {"max_input": 8000, "max_total": None, "max_prefill": 4096}
UNKNOWN_FIELD = b"\xf8\x06\x01"  # number 111, with the value 1


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The FP8 checkpoint, and its dequantized twin."""
    tokenizer = Tokenizer.from_str(byte_tokenizer_json())
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}
    for folder in (both := quantize(tmp_path_factory.mktemp("fp8"), "fp8")):
        tokenizer.save(f"{folder}/tokenizer.json")
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
        config = Path(folder, "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 8192}))
    return both


@pytest.fixture(scope="module")
def stock(folders):
    return Reference(folders[1])


@pytest.fixture(scope="module")
def shard(folders):
    variables = {"EXECUTION": "eager", "WARMUP": "off", "MAX_BATCH_SIZE": "4"}
    with launch_shard(folders[0], "--quantize", "fp8", "--max-input-tokens", "8000", env=variables) as shard:
        yield shard


@pytest.fixture
def router(shard):
    return shard.router("3.3")


def entry(text, new_tokens=4, **extra):
    return Entry(text, new_tokens, stopping={"ignore_eos_token": True}, extra=extra)


def test_a_prompt_above_the_routers_prefill_budget_joins_a_running_batch(shard, stock):
    router = shard.router("3.3", **LIMITS)
    running, long = entry("Once", 60), entry("a long story " * 320)
    router.queue.append(running)
    router.turn()
    router.budget = 2**20  # the driver charges every prompt as the longest
    router.run(long)
    assert len(stock.tokenizer.encode(long.text)) > LIMITS["max_prefill"]
    for each in (running, long):
        assert len(each.ids) == each.new_tokens
        assert each.ids == stock.greedy_choices(stock.tokenizer.encode(each.text), each.ids)


def test_a_bad_request_does_not_fail_the_batch_that_it_joins(router):
    running, bad = entry("Once", 60), entry("Twice", adapter_id="absent")
    router.queue.append(running)
    router.turn()
    router.run(bad)
    assert (running.error, len(running.ids)) == (None, 60)
    assert "adapter_id" in bad.error


@pytest.mark.parametrize(("release", "is_chat"), [("3.3", False), ("3.3", True), ("gaudi", False)])
def test_truncation_keeps_bos(shard, stock, release, is_chat):
    """A chat's BOS comes in its text, from the template."""
    extra = {"add_special_tokens": False} if is_chat else {}
    request = entry("<s>" * is_chat + "abcdefgh", truncate=4, prefill_logprobs=True, **extra)
    shard.router(release, max_input=100, max_total=200).run(request)
    assert list(request.generations[0].prefill_tokens.ids) == stock.tokenizer.encode("fgh")
    assert request.generations[0].prefill_tokens.ids[0] == BOS


def test_an_unknown_fine_tuned_model_is_not_the_base(router):
    (request,) = router.run(entry("Once", adapter_id="ft:small:gone", add_special_tokens=False))
    assert "adapter_id" in request.error


@pytest.mark.parametrize(
    ("name", "part_of"),
    [
        ("Request", lambda request: request),
        ("NextTokenChooserParameters", lambda request: request.parameters),
        ("StoppingCriteriaParameters", lambda request: request.stopping_parameters),
        ("InputChunk", lambda request: request.input_chunks.chunks.add()),
    ],
)
def test_a_field_of_a_changed_router_is_refused_by_its_number(router, name, part_of):
    request = router.message("Request")(**router.request(0, entry("Once")))
    part_of(request).MergeFromString(UNKNOWN_FIELD)
    with pytest.raises(grpc.RpcError, match=f"field 111 of `{name}`"):
        router.call("Prefill", batch={"id": 0, "requests": [request]})
