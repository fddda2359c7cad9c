"""Each case of the release table: a real server against transformers and its snapshot, also under load."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, product
from pathlib import Path

import pytest

import gaudi
import snapshot
from harness import SCRIPTS, launch, reference, run_command
from release_cases import CASES, pairwise_cases
from resume import digest, installed_packages
from small_models import save_model
from tgi_benchmark.scratch import ScratchEnvironment
from vision_models import VisionReference, data_url, picture, save_vision_model

ROOT = Path(__file__).parents[1]
HAS_CARD = shutil.which("hl-smi") is not None
LIMITS = "--max-total-tokens", "128", "--max-batch-size", "4", "--max-batch-prefill-tokens", "128"
PARAMETERS = {"max_new_tokens": 10, "ignore_eos": True, "details": True, "decoder_input_details": True}
REQUEST = {"inputs": "The ferry runs on Monday, Tuesday, Wednesday,", "parameters": PARAMETERS}
IMAGE = picture(60, 25)
LOAD = "--streams", "8", "--requests", "24", "--input-tokens", "70", "--output-tokens", "12", "--runs", "1"


def scripts_of(stack, cache):
    """Installs the stack in pytest's cache, where it stays for as long as what it is built on is the same."""
    if stack.requirement is None:
        return SCRIPTS
    folder = cache.mkdir("stacks") / stack.name
    basis = stack, SCRIPTS, ROOT, (ROOT / "pyproject.toml").read_text(), installed_packages()
    complete = folder / f"complete-{digest(basis)}"
    if not complete.exists():
        shutil.rmtree(folder, ignore_errors=True)
        scratch = ScratchEnvironment(folder)
        scratch.install("--no-deps", "--editable", ROOT)
        scratch.switch_to(stack.requirement)
        complete.touch()
    return folder / "bin"


@pytest.mark.release
@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_answers_as_recorded_alone_and_under_load(case, cache, tmp_path, request):
    model_id, name, env = case.model.hub_id, f"{case.model.name}-{case.precision.name}", {}
    vision = case.model.vision
    # Intel's bridge loads with its own torch alone.
    if case.model.small is not None and not (HAS_CARD and case.stack.requirement is None):
        name, env = f"small-{name}", gaudi.environment(count=case.shards)
        model_id = (
            save_vision_model(tmp_path, vision)
            if vision
            else save_model(tmp_path, vocab_size=50257, **case.model.small)
        )
    # A real LLaVA's image is up to 2,928 tokens.
    limits = LIMITS + ("--max-total-tokens", "4096") * bool(vision and not env)
    body = REQUEST | {"inputs": f"![]({data_url(IMAGE)})" * bool(vision) + REQUEST["inputs"]}
    flags = "--device", case.device, "--execution", case.execution, *case.precision.flags, "--warmup", "full"
    flags += "--num-shard", str(case.shards)
    tolerance = case.precision.tolerance
    if case.shards > 1 and "--quantize" in flags:  # each shard has scales of its own
        name += f"-{case.shards}shards"
    # A stack is installed without bytecode, which each of its processes would otherwise compile anew.
    env |= {"PYTHONDONTWRITEBYTECODE": ""} if case.stack.requirement else {}
    with launch(model_id, *limits, *flags, env=env, scripts=scripts_of(case.stack, cache)) as server:

        def ask(_=None):
            return server.http.post("/generate", json=body).raise_for_status().json()

        alone = ask()
        tokens = alone["details"]["prefill"] + alone["details"]["tokens"]
        ids = [token["id"] for token in tokens]
        wanted = (
            VisionReference(model_id).logprobs(ids, IMAGE) if vision else reference(model_id).logprobs(ids)
        )
        assert [token["logprob"] for token in tokens[1:]] == pytest.approx(wanted, abs=tolerance)
        if request.config.getoption("--update-snapshots"):
            snapshot.record(name, alone)

        with ThreadPoolExecutor(8) as pool:
            for reply in (alone, *pool.map(ask, range(8))):
                snapshot.check(reply, snapshot.recorded(name), tolerance)
        target = "--url", server.url, "--tokenizer-name", model_id
        load = run_command("text-generation-benchmark", "serving", *target, *LOAD)
        assert load.returncode == 0, load.stdout + load.stderr
        assert server.metric("tgi_compilations_total", phase="serving") == 0
        assert server.metric("tgi_cpu_fallbacks_total") == 0
        assert "was probed" not in server.log(), "this transformers is not on record: run make rebase"


@pytest.mark.parametrize("sizes", list(product([1, 2, 5], [1, 2, 3], [1, 3, 4])), ids=str)
def test_the_cases_hold_every_pair_of_model_mode_and_precision(sizes):
    cases = pairwise_cases(None, "cpu", *map(range, sizes))
    rows = [(case.model, case.execution, case.precision) for case in cases]
    for first, second in combinations(range(3), 2):
        assert len({(row[first], row[second]) for row in rows}) == sizes[first] * sizes[second]
    assert len(rows) == max(first * second for first, second in combinations(sizes, 2))


@pytest.mark.parametrize(
    ("edit", "passes"),
    [
        (lambda token: {"logprob": token["logprob"] + 5e-4}, True),
        (lambda token: {"id": 7}, True),
        (lambda token: {"id": 7, "logprob": token["logprob"] - 0.01}, False),
        (lambda token: {"logprob": token["logprob"] + 0.01}, False),
        (lambda token: {"text": "?"}, False),
    ],
)
def test_a_snapshot_allows_rounding_and_nothing_else(edit, passes):
    wanted, reply = (snapshot.recorded("gpt2-float32") for _ in range(2))
    token = reply["details"]["tokens"][3]
    token |= edit(token)
    if passes:
        snapshot.check(reply, wanted, 1e-3)
    else:
        with pytest.raises(AssertionError):
            snapshot.check(reply, wanted, 1e-3)
