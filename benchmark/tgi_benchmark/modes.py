"""Each mode, from its arguments to its report."""

import secrets
from argparse import Namespace
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from itertools import tee
from pathlib import Path
from typing import Any

from tgi_benchmark import static
from tgi_benchmark.arguments import BATCH_SIZES
from tgi_benchmark.compare import measure_both
from tgi_benchmark.display import warn
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.load import Endpoint
from tgi_benchmark.machine import cpu_name
from tgi_benchmark.measure import Meter, measure_loads
from tgi_benchmark.peers import measure_all
from tgi_benchmark.prompts import file_prompts, load_tokenizer, make_prompts
from tgi_benchmark.ratios import paired_ratios
from tgi_benchmark.results import Report, Server, Workload, read_report
from tgi_benchmark.servers import DTYPES
from tgi_benchmark.summary import compare_with_best
from tgi_protocol import environment
from tgi_protocol.socket_paths import DEFAULT_PREFIX, socket_path
from tgi_text.options import Options

_INPUT_TOKENS = 128
_PACED_REQUESTS_A_STREAM = 4
_CLIENT_FIELDS = ("api", "stop_at_eos", "max_first_token_ms", "max_between_tokens_ms")
_SAMPLING_FIELDS = ("top_k", "top_p", "typical_p", "repetition_penalty", "frequency_penalty", "top_n_tokens")


def _serving(arguments: Namespace) -> Report:
    is_paced = arguments.rate or arguments.sweep
    workload = _workload(arguments, _PACED_REQUESTS_A_STREAM * arguments.streams if is_paced else None)
    endpoint = Endpoint(arguments.url, model=arguments.served_model, api_key=arguments.api_key)
    prompts = _prompts(arguments, workload, loads=len(arguments.rate or ()) or 1 + (arguments.sweep or 0))
    meter = Meter(Server(name=endpoint.name), endpoint, workload, prompts)
    return _report(arguments, workload, measurements=measure_loads(meter, arguments.rate, arguments.sweep))


def _peers(arguments: Namespace) -> Report:
    workload = _workload(arguments)
    prompts = _prompts(arguments, workload)
    ours, *peers = measure_all(arguments.model, arguments.peer_dtype or DTYPES, workload, prompts)
    return _report(
        arguments, workload, measurements=[ours, *peers], comparison=compare_with_best(ours, peers)
    )


def _compare(arguments: Namespace) -> Report:
    workload = _workload(arguments)
    prompts = _prompts(arguments, workload)
    # A file's prompts differ in cost, so both sides get the same. Made-up ones are never repeated.
    both = tee(prompts) if arguments.prompts else (prompts, prompts)
    client = Endpoint("", model=arguments.served_model, api_key=arguments.api_key)
    old, new = measure_both(
        (arguments.baseline, arguments.candidate), arguments.model, client, workload, both
    )
    are_whole = old.succeeded and new.succeeded
    ratios = paired_ratios(old.runs, new.runs, arguments.tolerance / 100) if are_whole else []
    return _report(arguments, workload, measurements=[old, new], ratios=ratios)


def _static(arguments: Namespace) -> Report:
    if arguments.tokenizer_name or arguments.revision:
        warn("--tokenizer-name and --revision have no effect: the prompts are token ids.")
    length, new_tokens, seed = arguments.sequence_length, arguments.decode_length, _seed(arguments)
    given = {name: value for name in _SAMPLING_FIELDS if (value := getattr(arguments, name)) is not None}
    is_sampled = arguments.do_sample or given.keys() & {"top_k", "top_p", "typical_p"}
    temperature = arguments.temperature if arguments.temperature not in (None, 1) else float(bool(is_sampled))
    given |= {"temperature": temperature} | ({"watermark": True} if arguments.watermark else {})
    options = Options(max_new_tokens=new_tokens, ignore_eos=True, **given)
    prefix = environment.variables().get("SHARD_UDS_PATH", DEFAULT_PREFIX)
    with static.attach(arguments.master_shard_uds_path or socket_path(prefix)) as engine:
        info, largest = engine.info, max(static.largest_batch(engine.info, length + new_tokens), 1)
        sizes = list(dict.fromkeys(arguments.batch_size or (size for size in BATCH_SIZES if size <= largest)))
        if max(sizes) > largest:
            raise BenchmarkError(
                f"The engine runs at most {largest} such requests at once: lower --batch-size, or raise "
                "the launcher's --max-batch-size and --max-batch-total-tokens."
            )
        repeats = {"warmups": arguments.warmups, "runs": arguments.runs}
        batches = static.measure_batches(engine, sizes, length, options, seed=seed, **repeats)
    workload = Workload(
        streams=max(sizes), input_tokens=length, output_tokens=new_tokens, runs=arguments.runs, seed=seed
    )
    facts = {"device": info.device, "dtype": info.dtype, "execution": info.execution, **given}
    described = {name: str(value) for name, value in facts.items()}
    return _report(
        arguments, workload, model=info.model_id, measurements=[], batches=batches, engine=described
    )


def _workload(arguments: Namespace, requests: int | None = None) -> Workload:
    given = vars(arguments)
    file: Path | None = given.get("prompts")
    return Workload(
        streams=arguments.streams,
        input_tokens=None if file else arguments.input_tokens or _INPUT_TOKENS,
        output_tokens=arguments.output_tokens,
        runs=arguments.runs,
        seed=_seed(arguments),
        requests=given.get("requests") or requests,
        prompts_file=file.name if file else None,
        **{name: given[name] for name in _CLIENT_FIELDS if name in given},
    )


def _seed(arguments: Namespace) -> int:
    # A fixed default would find the last invocation's prompts in the server's prefix cache.
    return secrets.randbits(32) if arguments.seed is None else arguments.seed


def _prompts(arguments: Namespace, workload: Workload, loads: int = 1) -> Iterator[str]:
    if workload.prompts_file is None:
        return make_prompts(load_tokenizer(arguments.model), workload)
    count = workload.requests_per_run
    return file_prompts(
        arguments.prompts, workload.seed, min(count, workload.streams) + loads * workload.runs * count
    )


def _report(arguments: Namespace, workload: Workload, model: str | None = None, **results: Any) -> Report:
    return Report(
        mode=arguments.mode,
        created=datetime.now(timezone.utc).replace(microsecond=0),
        cpu=cpu_name(),
        model=model or arguments.model or arguments.served_model or "the served model",
        workload=workload,
        **results,
    )


MODES: dict[str, Callable[[Namespace], Report]] = {
    "static": _static,
    "serving": _serving,
    "peers": _peers,
    "compare": _compare,
    "report": lambda arguments: read_report(arguments.results),
}
