"""The configs of deployed models plan on their usual cards, and equal transformers when they are shrunk."""

import csv
from pathlib import Path

import pytest
import transformers

import sweep
from shard_threads import serve_in_shards
from small_models import greedy
from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout, RankInfo
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.protocol.errors import StartupError

MODELS = Path(__file__).parents[4] / "shared" / "models"
if not MODELS.is_dir() or transformers.__version__.startswith("4."):
    pytest.skip("needs the real configs, and transformers 5", allow_module_level=True)

pytestmark = pytest.mark.release

ROWS = csv.DictReader((MODELS / "cards.tsv").read_text().splitlines(), delimiter="\t")
CARDS = {row["name"]: int(row["cards_of_96GiB"]) for row in ROWS if row["group"] == "architecture"}
RECURRENT = [
    name for name in CARDS if name.startswith(("Nemotron-3", "Qwen3-Next", "Qwen3.5", "granite-4.0-h"))
]
SERVED = [name for name in CARDS if name not in RECURRENT]


def on_paper(name):
    config = Config.from_settings(
        model_id=str(MODELS / name), num_shard=CARDS[name], device_memory=96 * 2**30
    )
    return create_engine_config(config, plan_only=True, rank_info=RankInfo(ParallelLayout.of(config)))


def parameters(spec):
    return spec.linear_parameters + spec.other_parameters


@pytest.mark.parametrize("name", SERVED)
def test_it_plans_on_the_paged_runner_with_an_even_share_of_the_weights(name):
    engine_config = on_paper(name)
    assert engine_config.plan.model.runner == "paged"
    assert parameters(engine_config.plan.model) * CARDS[name] <= 1.1 * parameters(
        engine_config.structure.spec
    )


@pytest.mark.parametrize("name", RECURRENT)
def test_a_hybrid_is_refused_for_its_recurrent_state(name):
    with pytest.raises(StartupError, match="it keeps a recurrent state"):
        on_paper(name)


@pytest.mark.parametrize("name", SERVED)
def test_shrunk_it_equals_transformers_on_one_rank_and_on_two(tmp_path, monkeypatch, name):
    config, request = (
        transformers.AutoConfig.from_pretrained(MODELS / name),
        greedy(0, 50, 6, score_prompt=True),
    )
    assert sweep.check(config, tmp_path) == sweep.Outcome("paged")
    stock = sweep.save_shrunk(config, tmp_path)
    for outputs in serve_in_shards(str(tmp_path), 2, request, monkeypatch, execution="eager"):
        sweep.compare(stock, request, outputs)
