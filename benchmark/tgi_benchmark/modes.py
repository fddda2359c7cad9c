"""Runs each benchmark mode, from its parsed arguments to its report."""

import importlib.util
import platform
import random
import secrets
from argparse import Namespace
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from itertools import tee
from pathlib import Path
from typing import Any

from tgi_benchmark import static
from tgi_benchmark.arguments import BATCH_SIZES, custom_sizes
from tgi_benchmark.bucket_times import measure_buckets
from tgi_benchmark.compare import measure_both
from tgi_benchmark.display import warn
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.host.client import measure_host
from tgi_benchmark.load import Endpoint
from tgi_benchmark.measure import LoadGenerator, measure_loads
from tgi_benchmark.padding import measure_padding
from tgi_benchmark.peers.benchmark import PRECISIONS, PeerBenchmark
from tgi_benchmark.peers.scenarios import SCENARIOS
from tgi_benchmark.prompts import file_prompts, load_tokenizer, make_prompts, read_prompt_file
from tgi_benchmark.quality import default_texts, measure_quality
from tgi_benchmark.ratios import paired_ratios
from tgi_benchmark.replicas import measure_replicas
from tgi_benchmark.results import Report, Server, Workload, read_report
from tgi_benchmark.start import measure_start
from tgi_benchmark.training.experiment import measure_training, training_setups
from tgi_server.config import environment
from tgi_server.config.arguments import read_settings
from tgi_server.config.paths import DEFAULT_PREFIX, socket_path
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.frontend.data_files.prompts_file import Prompt, plain_text
from tgi_server.frontend.options import Options

_INPUT_TOKENS = 128
_RATE_REQUESTS_PER_STREAM = 4
_CLIENT_FIELDS = ("api", "stop_at_eos", "max_first_token_ms", "max_between_tokens_ms")
_SAMPLING_FIELDS = ("top_k", "top_p", "typical_p", "repetition_penalty", "frequency_penalty", "top_n_tokens")


def _serving(arguments: Namespace) -> Report:
    has_rate = arguments.rate or arguments.sweep
    workload = _workload(arguments, _RATE_REQUESTS_PER_STREAM * arguments.streams if has_rate else None)
    endpoint = Endpoint(arguments.url, model=arguments.served_model, api_key=arguments.api_key)
    prompts = _prompts(arguments, workload, loads=len(arguments.rate or ()) or 1 + (arguments.sweep or 0))
    generator = LoadGenerator(Server(name=endpoint.name), endpoint, workload, prompts)
    return _report(
        arguments, workload, measurements=measure_loads(generator, arguments.rate, arguments.sweep)
    )


def _peers(arguments: Namespace) -> Report:
    scenarios = [SCENARIOS[name] for name in dict.fromkeys(arguments.work or SCENARIOS)]
    if sizes := custom_sizes(arguments):
        scenarios = [SCENARIOS["batch"]._replace(**sizes)]
    programs = {"llama.cpp": arguments.llama_server, "openvino": arguments.openvino_python}
    peers = {name: path for name, path in programs.items() if path} | {"transformers": None}
    skipped = arguments.skip or ()
    if missing := programs.keys() - peers.keys():
        warn(f"{' and '.join(sorted(missing))} will be skipped: see --llama-server and --openvino-python.")
    benchmark = PeerBenchmark(
        model_id=arguments.model,
        scenarios=scenarios,
        runs=arguments.runs,
        seed=_seed(arguments),
        weights_folder=arguments.converted_weights and arguments.converted_weights.expanduser().absolute(),
    )
    selected = {name: path for name, path in peers.items() if name not in skipped}
    benchmark.run(list(dict.fromkeys(arguments.precision or PRECISIONS)), selected, skipped)
    results = {name: getattr(benchmark, name) for name in ("measurements", "comparisons", "figures")}
    return _report(arguments, _placeholder_workload(benchmark.seed, runs=benchmark.runs), **results)


def _quality(arguments: Namespace) -> Report:
    seed, file = _seed(arguments), arguments.prompts
    texts = list(map(plain_text, read_prompt_file(file))) if file else default_texts()
    random.Random(seed).shuffle(texts)
    figures = {"Precision": measure_quality(arguments.model, texts, arguments.tokens)}
    return _report(arguments, _placeholder_workload(seed, prompts_file=file and file.name), figures=figures)


def _host(arguments: Namespace) -> Report:
    workload = _workload(arguments)
    return _report(arguments, workload, figures={"A 10 ms step": measure_host(arguments.model, workload)})


def _replicas(arguments: Namespace) -> Report:
    workload = _workload(arguments)
    figures = measure_replicas(arguments.model, arguments.replicas, workload)
    return _report(arguments, workload, figures={"Output tokens/s": figures})


def _adapters(arguments: Namespace) -> Report:
    from tgi_benchmark.adapters import measure_adapters  # it needs torch

    workload = _workload(arguments)
    figures = measure_adapters(arguments.model, arguments.adapters, arguments.rank, workload)
    return _report(arguments, workload, figures={"Output tokens/s": figures})


def _training(arguments: Namespace) -> Report:
    skipped = arguments.skip or ()
    if "peft" not in skipped and importlib.util.find_spec("peft") is None:
        raise BenchmarkError('This mode needs peft: run `pip install ".[benchmark]"`, or give --skip peft.')
    sizes = {"input_tokens": 512, "output_tokens": 32, "requests": arguments.requests, "runs": arguments.runs}
    workload = Workload(streams=1, seed=_seed(arguments), **sizes)
    figures = measure_training(
        arguments.model,
        training_setups(arguments.bound or (0.5, 1, 2), arguments.pause or (0.25,), skipped),
        workload,
    )
    return _report(arguments, workload, figures={"Training beside serving": figures})


def _library(arguments: Namespace) -> Report:
    from tgi_benchmark.library import measure_library  # it needs torch

    workload = _placeholder_workload(_seed(arguments), arguments.runs, requests=arguments.requests)
    figures = measure_library(arguments.model, arguments.batch_size, workload)
    return _report(arguments, workload, figures={"Seconds for all prompts": figures})


def _embeddings(arguments: Namespace) -> Report:
    from tgi_benchmark.embeddings import measure_embeddings  # it needs torch

    workload = _placeholder_workload(_seed(arguments), arguments.runs, requests=arguments.requests)
    return _report(arguments, workload, figures=measure_embeddings(arguments.model, workload))


def _start(arguments: Namespace) -> Report:
    figures = {"Seconds to the first token": measure_start(arguments.model, arguments.runs)}
    return _report(arguments, _placeholder_workload(_seed(arguments), arguments.runs), figures=figures)


def _padding(arguments: Namespace) -> Report:
    flags = Namespace(model_id=arguments.model, device="hpu", device_memory="96GiB", tuned_shapes="false")
    config, seed = read_settings(flags, environment.variables())[0], _seed(arguments)
    figures = measure_padding(
        create_engine_config(config, plan_only=True).plan, config, arguments.requests, seed
    )
    return _report(
        arguments, _placeholder_workload(seed, requests=arguments.requests), figures={"Padding": figures}
    )


def _cost(arguments: Namespace) -> Report:
    from tgi_benchmark.cost.figures import cost_figures  # it needs torch

    workload = _placeholder_workload(arguments.seed or 0, requests=arguments.requests)
    figures = cost_figures(arguments.model, arguments.num_shard, arguments.max_total_tokens, workload)
    return _report(arguments, workload, figures=figures)


def _buckets(arguments: Namespace) -> Report:
    workload = _placeholder_workload(_seed(arguments), arguments.runs)
    return _report(arguments, workload, figures=measure_buckets(arguments.model, workload))


def _experts(arguments: Namespace) -> Report:
    from tgi_benchmark.experts import measure_experts  # it needs torch

    workload, model = _workload(arguments), f"seeded Qwen 3 models of {arguments.layers} layers"
    return _report(arguments, workload, model=model, figures=measure_experts(arguments.layers, workload))


def _quantization(arguments: Namespace) -> Report:
    from tgi_benchmark.quantization import measure_quantization  # it needs torch

    workload = _workload(arguments)
    return _report(
        arguments, workload, figures=measure_quantization(arguments.model, workload, arguments.cached_tokens)
    )


def _speculation(arguments: Namespace) -> Report:
    from tgi_benchmark.speculation import DEFAULT_PROMPTS, Speculation, measure_speculation  # it needs torch

    file, sizes = (
        arguments.prompts,
        {name: getattr(arguments, name) for name in ("streams", "output_tokens", "runs")},
    )
    workload = Workload(input_tokens=None, seed=_seed(arguments), prompts_file=file and file.name, **sizes)
    texts = list(map(plain_text, read_prompt_file(file))) if file else DEFAULT_PROMPTS
    speculation = Speculation(arguments.draft_model, arguments.speculate, arguments.temperature or 0.0)
    model = f"{arguments.model}, with drafts from {arguments.draft_model or 'n-gram lookup'}"
    return _report(
        arguments, workload, model, figures=measure_speculation(arguments.model, speculation, texts, workload)
    )


def _hybrid(arguments: Namespace) -> Report:
    from tgi_benchmark.hybrid import measure_hybrid  # it needs torch

    workload, model = _workload(arguments), f"a seeded Qwen 3.5 model of {arguments.layers} layers"
    return _report(arguments, workload, model=model, figures=measure_hybrid(arguments.layers, workload))


def _offload(arguments: Namespace) -> Report:
    from tgi_benchmark.offload import measure_offload  # it needs torch

    workload = _workload(arguments)
    return _report(arguments, workload, figures=measure_offload(arguments.model, workload))


def _placeholder_workload(seed: int, runs: int = 1, **fields: Any) -> Workload:
    """Returns the stored workload of a mode that chooses its own concurrency and lengths."""
    return Workload(streams=0, input_tokens=None, output_tokens=0, runs=runs, seed=seed, **fields)


def _compare(arguments: Namespace) -> Report:
    workload = _workload(arguments)
    prompts = _prompts(arguments, workload)
    # A file's prompts differ in cost, so both servers get the same ones. Synthetic prompts never repeat.
    both = tee(prompts) if arguments.prompts else (prompts, prompts)
    client = Endpoint("", model=arguments.served_model, api_key=arguments.api_key)
    old, new = measure_both(
        (arguments.baseline, arguments.candidate), arguments.model, client, workload, both
    )
    both_succeeded = old.succeeded and new.succeeded
    ratios = paired_ratios(old.runs, new.runs, arguments.tolerance / 100) if both_succeeded else []
    return _report(arguments, workload, measurements=[old, new], ratios=ratios)


def _static(arguments: Namespace) -> Report:
    if arguments.tokenizer_name or arguments.revision:
        warn("--tokenizer-name and --revision have no effect: the prompts are token ids.")
    length, new_tokens, seed = arguments.sequence_length, arguments.decode_length, _seed(arguments)
    values = {name: value for name in _SAMPLING_FIELDS if (value := getattr(arguments, name)) is not None}
    is_sampled = arguments.do_sample or values.keys() & {"top_k", "top_p", "typical_p"}
    temperature = arguments.temperature if arguments.temperature not in (None, 1) else float(bool(is_sampled))
    values |= {"temperature": temperature} | ({"watermark": True} if arguments.watermark else {})
    options = Options(max_new_tokens=new_tokens, ignore_eos=True, **values)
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
    settings = {"device": info.device, "dtype": info.dtype, "execution": info.execution, **values}
    described = {name: str(value) for name, value in settings.items()}
    return _report(arguments, workload, model=info.model_id, batches=batches, engine=described)


def _workload(arguments: Namespace, requests: int | None = None) -> Workload:
    values = vars(arguments)
    file: Path | None = values.get("prompts")
    return Workload(
        streams=arguments.streams,
        input_tokens=None if file else arguments.input_tokens or _INPUT_TOKENS,
        output_tokens=arguments.output_tokens,
        runs=arguments.runs,
        seed=_seed(arguments),
        requests=values.get("requests") or requests,
        prompts_file=file.name if file else None,
        **{name: values[name] for name in _CLIENT_FIELDS if name in values},
    )


def _seed(arguments: Namespace) -> int:
    # A fixed default would find the last invocation's prompts in the server's prefix cache.
    return secrets.randbits(32) if arguments.seed is None else arguments.seed


def _prompts(arguments: Namespace, workload: Workload, loads: int = 1) -> Iterator[Prompt]:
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
        cpu=_cpu_name(),
        model=model or arguments.model or arguments.served_model or "the served model",
        workload=workload,
        **results,
    )


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        key, _, value = line.partition(":")
        if key.strip() == "model name":
            return value.strip()
    return platform.processor() or platform.machine()


MODES: dict[str, Callable[[Namespace], Report]] = {
    "static": _static,
    "serving": _serving,
    "peers": _peers,
    "compare": _compare,
    "quality": _quality,
    "quantization": _quantization,
    "speculation": _speculation,
    "host": _host,
    "padding": _padding,
    "cost": _cost,
    "buckets": _buckets,
    "experts": _experts,
    "hybrid": _hybrid,
    "offload": _offload,
    "replicas": _replicas,
    "adapters": _adapters,
    "training": _training,
    "library": _library,
    "embeddings": _embeddings,
    "start": _start,
    "report": lambda arguments: read_report(arguments.results),
}
