"""Times the later turns of chats that outgrow the device's KV cache, with the host tier and without it."""

import random
import statistics
import time
from collections import defaultdict

from msgspec.structs import replace

from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.results import Figures, Workload
from tgi_benchmark.seeded_models import open_engine
from tgi_server.engine.core import EngineCore
from tgi_server.protocol.messages import Request, ScoredToken

_MESSAGE_TOKENS = 32
_HISTORIES_OVER_CACHE = 4


def measure_offload(model_id: str, workload: Workload) -> Figures:
    """Runs `streams` chats in rotation, with `runs` turns after the first. Both engines take each turn."""
    first_tokens = workload.input_tokens or 0
    longest = first_tokens + workload.runs * (workload.output_tokens + _MESSAGE_TOKENS)
    cache_tokens = workload.streams * first_tokens // _HISTORIES_OVER_CACHE
    if cache_tokens < longest + workload.output_tokens:
        raise BenchmarkError("A quarter of the first prompts must have room for one chat: raise --streams.")
    one_turn = replace(workload, streams=1, input_tokens=longest)
    plain = open_engine(model_id, one_turn, max_batch_total_tokens=cache_tokens)
    size = 2 * _HISTORIES_OVER_CACHE * plain.plan.memory.kv_cache
    offloading = open_engine(model_id, one_turn, max_batch_total_tokens=cache_tokens, kv_offload_size=size)
    engines = {"Device alone": plain, "With the host tier": offloading}

    chance, vocabulary = random.Random(workload.seed), range(plain.plan.model.vocab_size)
    histories = [chance.choices(vocabulary, k=first_tokens) for _ in range(workload.streams)]
    seconds: dict[tuple[str, bool], list[float]] = defaultdict(list)
    num_identical = 0
    for turn in range(1 + workload.runs):
        for history in histories:
            answers = []
            for name, engine in engines.items():
                waited, answer = _take_turn(engine, history, workload.output_tokens)
                seconds[name, turn > 0].append(waited)
                answers.append(answer)
            num_identical += answers[0] == answers[1]
            history += [token.id for token in answers[0]] + chance.choices(vocabulary, k=_MESSAGE_TOKENS)

    def row(name: str) -> dict[str, float]:
        ratios = (a / b for a, b in zip(seconds["Device alone", True], seconds[name, True], strict=True))
        return {
            "First turns, ms": 1000 * statistics.median(seconds[name, False]),
            "Later turns, ms": 1000 * statistics.median(seconds[name, True]),
            "Later turns, times lower": statistics.median(ratios),
        }

    turns = {"Turns": workload.streams * (1 + workload.runs), "With the same bits": num_identical}
    return {
        "Median time to first token": {name: row(name) for name in engines},
        "Tokens and log-probabilities": {"Both engines": dict(turns)},
    }


def _take_turn(engine: EngineCore, history: list[int], new_tokens: int) -> tuple[float, list[ScoredToken]]:
    """Returns the seconds to the first token, and the answer."""
    started, waited, answer = time.perf_counter(), 0.0, []
    engine.add(Request(id=0, prompt_ids=tuple(history), max_new_tokens=new_tokens, ignore_eos=True))
    while engine.has_work:
        for output in engine.step().outputs:
            if output.token is None:
                raise BenchmarkError(f"A request failed: {output.error}")
            waited = waited or time.perf_counter() - started
            answer.append(output.token)
    return waited, answer
