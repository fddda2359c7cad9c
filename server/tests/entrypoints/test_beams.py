import json
from pathlib import Path

import pytest
import torch

from references import GPT2, Reference, reference
from small_models import greedy, open_engine, random_prompt, save_model
from tgi_server import LLM, SamplingParams
from tgi_server.protocol.messages import Beams

pytestmark = pytest.mark.parity

END_IDS = [2, 74, 130, 200, 257]  # so many that beams end at all lengths


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = Path(save_model(tmp_path_factory.mktemp("llama")), "generation_config.json")
    path.write_text(json.dumps({"eos_token_id": END_IDS}))
    return str(path.parent)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, max_total_tokens=128, max_batch_total_tokens=256, max_batch_size=6) as opened:
        yield opened


def stock_beams(stock, prompt, width, count, **options):
    ids = torch.tensor([prompt])
    found = stock.model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=count,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    lengths = (found.beam_indices >= 0).sum(1).tolist()
    answers = [
        row[len(prompt) :][:length] for row, length in zip(found.sequences.tolist(), lengths, strict=True)
    ]
    return answers, found.sequences_scores.tolist()


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize(("width", "length_penalty"), [(2, 1.0), (4, 0.0), (4, 2.0), (3, -0.5)])
def test_searches_in_a_crowded_cache_equal_transformers(llm, folder, width, length_penalty, early_stopping):
    rules = {"length_penalty": length_penalty, "early_stopping": early_stopping}
    prompts, stock = [random_prompt(length, length) for length in (1, 16, 17, 45)], Reference(folder)
    results = llm.generate(prompts, SamplingParams(use_beam_search=True, n=width, max_tokens=30, **rules))
    for prompt, result in zip(prompts, results, strict=True):
        answers, scores = stock_beams(stock, list(prompt), width, 30, **rules)
        assert [output.token_ids for output in result.outputs] == answers
        assert [output.score for output in result.outputs] == pytest.approx(scores, rel=1e-3)
    endings = {output.finish_reason for result in results for output in result.outputs}
    assert "stop" in endings or (length_penalty == 2 and early_stopping is not True)


@pytest.mark.release
def test_on_real_weights():
    prompt = reference(GPT2).prompt_ids(20)
    with LLM(GPT2, max_total_tokens=64, max_batch_size=4) as llm:
        [result] = llm.generate(prompt, SamplingParams(use_beam_search=True, n=4, max_tokens=16))
    assert [output.token_ids for output in result.outputs] == stock_beams(reference(GPT2), prompt, 4, 16)[0]


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_four_beams_hold_the_prompts_blocks_once_and_a_cancelled_search_holds_none(folder, prefix_caching):
    engine, held = open_engine(folder, 2, prefix_caching=prefix_caching), []
    scheduler, pool = engine.scheduler, engine.kv_cache.pools[0]
    record = scheduler.record

    def watch(step, results):
        held.append((len(scheduler.running), pool.size - pool.num_free))
        return record(step, results)

    scheduler.record = watch
    engine.add(greedy(1, 96, 12, beams=Beams(width=4)))
    outputs = []
    while engine.has_work:
        outputs += engine.step().outputs
    assert [len(output.hypotheses) for output in outputs] == [4]
    assert max(held) == (4, 96 // 16 + 4)
    assert max(blocks for _, blocks in held) == 96 // 16 + 4
    # Were no unfinished block taken over, all four would read their tokens again in each step.
    assert engine.status().prefill_tokens < 96 + 3 * sum(range(12))
    engine.add(greedy(2, 50, 12, beams=Beams(width=4)))
    for _ in range(5):
        engine.step()
    engine.cancel(2)
    while engine.has_work:
        assert not engine.step().outputs
    assert (pool.num_free, engine.request_ids()) == (pool.size, [])
