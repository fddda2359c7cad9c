"""A real server with FP8 weights and cache, on the stand-in for a Gaudi card."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gaudi
from fp8_reference import dequantized_model, errors
from harness import free_port, reference, run_command
from small_models import save_model
from test_gaudi_server import on_card

pytestmark = pytest.mark.servers


@pytest.mark.release
def test_it_answers_as_the_dequantized_model_and_compiles_nothing_while_serving(tmp_path):
    folder = save_model(tmp_path / "model", vocab_size=50257)
    stock = reference(folder)
    prompts = [stock.prompt_ids(length, skip) for length, skip in ((5, 3), (35, 0), (9, 50), (1, 9), (7, 20))]
    flags = ("--quantize", "fp8", "--kv-cache-dtype", "fp8_e4m3fn")
    with on_card(folder, tmp_path / "cache", *flags, ENABLE_HPU_GRAPH="true") as server:

        def ask(ids):
            tokens = server.generate(stock.tokenizer.decode(ids), max_new_tokens=6, ignore_eos=True)["tokens"]
            return ids, [token["id"] for token in tokens], [token["logprob"] for token in tokens]

        with ThreadPoolExecutor(len(prompts)) as pool:
            answers = list(pool.map(ask, prompts))
        assert "FP8 weights: 14 of 15 linear layers" in server.log()
        assert server.metric("tgi_compilations_total", phase="serving") == 0
        assert server.metric("tgi_cpu_fallbacks_total") == 0
    from_rounded, from_exact = (
        errors(dequantized_model(folder, *rounding), answers).view(len(prompts), -1)
        for rounding in ((240, (240, torch.float8_e4m3fn)), (None,))
    )
    # Only the first tokens can be equal, since decode also rounds its queries and attention weights.
    assert from_rounded[:, 0].median() < 1e-4 < 3e-3 < from_exact[:, 0].median()
    assert from_rounded[:, 1:].mean() < from_exact[:, 1:].mean()
    [recipes] = (tmp_path / "cache" / "recipes").iterdir()
    assert recipes.name.endswith("-fp8-kv_fp8_e4m3fn")


def test_the_launcher_answers_a_measuring_config_with_the_command_that_measures(tmp_path):
    (tmp_path / "measure.json").write_text('{"mode": "MEASURE"}')
    env = gaudi.environment() | {"QUANT_CONFIG": str(tmp_path / "measure.json")}
    flags = ("--model-id", str(tmp_path), "--hostname", "127.0.0.1", "--port", str(free_port()))
    result = run_command("text-generation-launcher", *flags, env=env)
    assert result.returncode == 2
    assert f"text-generation-server measure --model-id {tmp_path} --prompts" in result.stderr
