"""Parses the command line. Without a mode, it accepts the flags of TGI's own benchmark."""

import argparse
import math
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import get_args
from urllib.parse import urlsplit

from tgi_benchmark.compare import ROLES, is_server
from tgi_benchmark.peers.benchmark import PEERS, PRECISIONS
from tgi_benchmark.peers.scenarios import SCENARIOS
from tgi_benchmark.results import Api
from tgi_server.config.command_line import CommandParser
from tgi_server.config.parsers import parse_secret
from tgi_server.config.paths import DEFAULT_PREFIX

BATCH_SIZES = (1, 2, 4, 8, 16, 32)
_MODES = {
    "static": "time prefill and decode by batch size on the engine running on this host (default)",
    "serving": "send load to a running TGI or OpenAI-compatible server, and measure throughput and latency",
    "peers": "compare tgi-hpu with llama.cpp, OpenVINO GenAI and transformers on the CPU",
    "compare": "measure two servers or releases in alternating runs, and fail on a regression",
    "quality": "compare each precision with float32, by perplexity and top-1 agreement",
    "quantization": "time steps with int4 and int8 weights, and with an 8-bit KV cache, on the CPU",
    "speculation": "measure the acceptance and the speed of speculative decoding, beside plain decoding",
    "host": "measure the server's host overhead, with a 10 ms wait in place of each model step",
    "padding": "simulate a chat-like trace, and report how much of Gaudi's work is bucket padding",
    "cost": "estimate Gaudi's padding and throughput with the cost model, beside vllm-gaudi's bucket rules",
    "buckets": "time flat attention's buckets on this machine's device, beside the cost model's ranking",
    "experts": "time a seeded mixture of experts against a dense model of its active size",
    "hybrid": "time a seeded model with recurrent layers against transformers' generate",
    "offload": "time the later turns of chats that outgrow the KV cache, with and without the host tier",
    "replicas": "measure data-parallel scaling: several single-threaded replicas against one",
    "adapters": "compare throughput with several LoRA adapters against the base model alone",
    "training": "measure fine-tuning throughput against the latency of concurrent requests",
    "library": "compare LLM.generate with transformers' batched generate",
    "embeddings": "compare LLM.embed with sentence-transformers at its best batch size",
    "start": "measure the time from launch to first token, with and without an exported artifact",
    "report": "show the results that --output stored",
}
_SIZES = ("streams", "input_tokens", "output_tokens")
_REPEATABLE = "repeatable (default: all)"
_MODEL_HELP = "Hub id or local folder of the model"


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = CommandParser(prog="text-generation-benchmark", description="Measure text generation servers.")
    commands = parser.add_subparsers(title="modes", dest="mode", required=True, metavar="MODE")
    modes = {name: commands.add_parser(name, help=text, description=text) for name, text in _MODES.items()}
    _add_static(modes["static"])
    _add_serving(modes["serving"])
    _add_peers(modes["peers"])
    _add_compare(modes["compare"])
    for name in _MODES.keys() - {"static", "serving", "peers", "compare", "experts", "hybrid", "report"}:
        modes[name].add_argument("--model-id", dest="model", required=True, help=_MODEL_HELP)
    modes["quality"].add_argument(
        "--prompts", type=Path, metavar="FILE", help="texts to score (default: Python's language reference)"
    )
    _add_count(modes["quality"], "--tokens", 8192, "maximum number of tokens to score")
    _add_workload(modes["quantization"], runs=3, streams=1, output_tokens=64)
    _add_count(modes["quantization"], "--cached-tokens", 4096, "tokens in each prompt, for the caches")
    _add_speculation(modes["speculation"])
    _add_workload(modes["host"], runs=3, streams=256, output_tokens=2000)
    _add_count(modes["padding"], "--requests", 2000, "requests in the trace")
    _add_count(modes["cost"], "--num-shard", 1, "cards that share the model")
    _add_count(modes["cost"], "--requests", 2000, "requests in the chat trace")
    text = "a context limit; repeatable (default: 4096, 32768 and 131072, as far as the model has positions)"
    modes["cost"].add_argument("--max-total-tokens", type=_count, action="append", metavar="N", help=text)
    _add_count(modes["buckets"], "--runs", 2, "timings of each bucket, of which the shortest counts")
    _add_workload(modes["experts"], runs=3, streams=1, output_tokens=64)
    _add_count(modes["experts"], "--layers", 12, "decoder layers, of 78 million parameters each")
    _add_workload(modes["hybrid"], runs=3, streams=8, output_tokens=128)
    _add_count(modes["hybrid"], "--layers", 8, "decoder layers, of 21 million parameters each")
    _add_workload(modes["offload"], runs=2, streams=8, output_tokens=16)
    _add_workload(modes["replicas"], runs=3)
    _add_count(
        modes["replicas"], "--replicas", 2, "number of replicas; each gets --streams concurrent requests"
    )
    _add_workload(modes["adapters"], runs=3)
    _add_count(modes["adapters"], "--adapters", 8, "number of LoRA adapters in use at once")
    _add_count(modes["adapters"], "--rank", 16, "LoRA rank of each adapter")
    _add_training(modes["training"])
    _add_count(modes["library"], "--requests", 200, "prompts, with 16-256 input and 16-64 output tokens")
    _add_count(modes["library"], "--batch-size", 32, "batch size for transformers")
    _add_count(modes["embeddings"], "--requests", 1000, "texts in a run, of 4 to 160 words")
    for name in ("library", "embeddings", "start"):
        _add_count(modes[name], "--runs", 2, "runs of each variant, alternating")
    modes["report"].add_argument("results", type=Path, metavar="FILE", help="a file that --output wrote")
    for mode in modes.values():
        mode.add_argument(
            "--html", type=_writable_file, metavar="FILE", help="write an HTML report with plots"
        )
        if mode is not modes["report"]:
            mode.add_argument(
                "--output", type=_writable_file, metavar="FILE", help="write the results as JSON"
            )
            mode.add_argument(
                "--seed", type=int, metavar="N", help="random seed for the prompts (default: random)"
            )
    is_static = not words or (words[0].startswith("-") and words[0] not in ("-h", "--help"))
    arguments = parser.parse_args(["static", *words] if is_static else words)
    if conflict := _conflict(arguments):
        modes[arguments.mode].error(conflict)
    return arguments


def custom_sizes(arguments: argparse.Namespace) -> dict[str, int]:
    """Returns the scenario sizes that were set on the command line."""
    return {name: size for name in _SIZES if (size := getattr(arguments, name))}


def _conflict(arguments: argparse.Namespace) -> str | None:
    """Returns an error message if some flags cannot be combined."""
    passed = {name for name, value in vars(arguments).items() if value is not None}
    paths = [getattr(arguments, name).resolve() for name in passed & {"html", "output", "results", "prompts"}]
    if len(set(paths)) < len(paths):
        return "one file is named twice, and would be overwritten: give each its own name"
    if "work" in passed and custom_sizes(arguments):
        return "--work sets its own sizes: leave out either --work, or --streams and the token counts"
    if getattr(arguments, "replicas", None) == 1:
        return "--replicas must be at least 2"
    if arguments.mode == "experts" and arguments.output_tokens == 1:
        return "--output-tokens must be at least 2, since the first token comes from the prefill"
    if arguments.mode not in ("serving", "compare"):
        return None
    if {"prompts", "input_tokens"} <= passed:
        return "--input-tokens is for synthetic prompts: leave it out with --prompts"
    if not passed & {"model", "prompts"}:
        return f"give {'--tokenizer-name' if arguments.mode == 'serving' else '--model-id'}, or --prompts"
    if "served_model" in passed and arguments.api == "tgi":
        return "--served-model is for OpenAI's routes: leave it out with --api tgi"
    if arguments.mode == "compare":
        if "model" not in passed and not all(is_server(getattr(arguments, role)) for role in ROLES):
            return "a release needs --model-id, the model to start it with"
        if arguments.runs < 3:
            return "--runs must be at least 3, to compute a confidence interval"
    return None


def _add_static(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-t", "--tokenizer-name", metavar="NAME", help="ignored: the prompts are token ids")
    parser.add_argument("--revision", help="ignored, like --tokenizer-name")
    sizes = ", ".join(map(str, BATCH_SIZES))
    text = f"batch size to measure; repeatable (default: those of {sizes} that the engine can hold)"
    parser.add_argument("-b", "--batch-size", type=_count, action="append", metavar="N", help=text)
    _add_count(parser, "-s --sequence-length", 10, "tokens in each prompt")
    _add_count(parser, "-d --decode-length", 8, "tokens to generate for each request")
    _add_count(parser, "-r --runs", 10, "measured runs of each batch size")
    text = "warm-up runs of each batch size (default: 1)"
    parser.add_argument("-w", "--warmups", type=_whole_number, default=1, metavar="N", help=text)
    parser.add_argument(
        "-m",
        "--master-shard-uds-path",
        type=Path,
        metavar="PATH",
        help=f"the engine's socket (default: $SHARD_UDS_PATH-0, or {DEFAULT_PREFIX}-0)",
    )
    sampling = parser.add_argument_group("sampling, as on /generate")
    for name in ("temperature", "top-p", "typical-p", "repetition-penalty", "frequency-penalty"):
        sampling.add_argument(f"--{name}", type=float, metavar="X")
    for name in ("top-k", "top-n-tokens"):
        sampling.add_argument(f"--{name}", type=_whole_number, metavar="N")
    for name in ("do-sample", "watermark"):
        sampling.add_argument(f"--{name}", action="store_true")


def _add_serving(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", type=_url, required=True, help="the server's URL, such as http://127.0.0.1:3000"
    )
    parser.add_argument("--tokenizer-name", dest="model", help=f"{_MODEL_HELP}, to generate prompts")
    _add_workload(parser, runs=3)
    _add_client(parser)
    arrivals = parser.add_mutually_exclusive_group()
    text = "requests per second with Poisson arrivals, instead of a fixed concurrency; repeatable"
    arrivals.add_argument("--rate", type=_positive, action="append", metavar="X", help=text)
    text = "measure at a fixed concurrency, and then at N request rates up to 1.2 times the rate it reached"
    arrivals.add_argument("--sweep", type=_count, metavar="N", help=text)


def _add_peers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model-id", dest="model", required=True, help=_MODEL_HELP)
    parser.add_argument(
        "--llama-server", type=_program, metavar="FILE", help="llama.cpp's llama-server, built for this CPU"
    )
    text = "the Python of an environment that has openvino-genai and optimum-intel"
    parser.add_argument("--openvino-python", type=_program, metavar="FILE", help=text)
    text = "keeps the peers' converted weights for later invocations; empty it if the model changes"
    parser.add_argument("--converted-weights", type=Path, metavar="DIR", help=text)
    parser.add_argument("--work", action="append", choices=SCENARIOS, help=f"scenario to run; {_REPEATABLE}")
    parser.add_argument(
        "--precision", action="append", choices=PRECISIONS, help=f"weight precision; {_REPEATABLE}"
    )
    formats = {name: None for peer in PEERS.values() for names in peer.dtypes.values() for name in names}
    text = "a peer, or one of its weight formats, to skip; repeatable"
    parser.add_argument("--skip", action="append", choices=[*PEERS, *formats], help=text)
    for name in _SIZES:
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=_count, metavar="N", help="defines a custom scenario"
        )
    _add_count(parser, "--runs", 1, "measured runs of each scenario")


def _add_speculation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--draft-model", metavar="MODEL", help="as for the launcher (default: n-gram lookup)")
    text = "the most draft tokens in a step, up to 16 (default: 3)"
    parser.add_argument("--speculate", type=_count, choices=range(1, 17), default=3, metavar="N", help=text)
    parser.add_argument("--temperature", type=_positive, metavar="X", help="sample at this (default: greedy)")
    text = "the users' messages (default: six of several kinds)"
    parser.add_argument("--prompts", type=Path, metavar="FILE", help=text)
    _add_count(parser, "--streams", 1, "number of concurrent requests")
    _add_count(parser, "--output-tokens", 128, "most tokens to generate for each request")
    _add_count(parser, "--runs", 6, "batches of requests")


def _add_training(parser: argparse.ArgumentParser) -> None:
    text = (
        "how long training may defer a request, as a multiple of the mean time between requests; "
        "repeatable (default: 0.5, 1 and 2)"
    )
    parser.add_argument("--bound", type=_positive, action="append", metavar="X", help=text)
    text = (
        "also run --bound 1 with training allowed to pause a stream for this long, in the same unit; "
        "repeatable (default: 0.25)"
    )
    parser.add_argument("--pause", type=_positive, action="append", metavar="X", help=text)
    text = "skip the run with shared forward passes, or the run with a separate PEFT process; repeatable"
    parser.add_argument("--skip", action="append", choices=("shared", "peft"), help=text)
    _add_count(parser, "--requests", 54, "requests in a run")
    _add_count(parser, "--runs", 2, "runs of each setting, alternating")


def _add_compare(parser: argparse.ArgumentParser) -> None:
    for role in ROLES:
        text = "a server's URL, or a release: a virtual environment's folder or anything that pip can install"
        parser.add_argument(role, type=lambda side: _url(side) if is_server(side) else side, help=text)
    parser.add_argument("--model-id", "--tokenizer-name", dest="model", help=_MODEL_HELP)
    text = "the largest slowdown that does not count as a regression (default: 5)"
    parser.add_argument("--tolerance", type=_positive, default=5, metavar="PERCENT", help=text)
    _add_workload(parser, runs=10)
    _add_client(parser)


def _add_workload(
    parser: argparse.ArgumentParser, *, runs: int, streams: int = 16, output_tokens: int = 128
) -> None:
    _add_count(parser, "--streams", streams, "number of concurrent requests")
    parser.add_argument(
        "--input-tokens", type=_count, metavar="N", help="tokens in each prompt (default: 128)"
    )
    _add_count(parser, "--output-tokens", output_tokens, "tokens to generate for each request")
    _add_count(parser, "--runs", runs, "measured runs")


def _add_client(parser: argparse.ArgumentParser) -> None:
    text = "requests in a run (default: one per stream, or four with --rate and --sweep)"
    parser.add_argument("--requests", type=_count, metavar="N", help=text)
    parser.add_argument(
        "--prompts", type=Path, metavar="FILE", help="JSON Lines, ShareGPT, CSV or plain text"
    )
    text = (
        "the route to call: /v1/completions, /v1/chat/completions or /generate_stream (default: completions)"
    )
    parser.add_argument("--api", choices=get_args(Api), default="completions", help=text)
    parser.add_argument(
        "--served-model", metavar="NAME", help="the `model` field of requests (default: omitted)"
    )
    parser.add_argument(
        "--api-key", type=_api_key, metavar="KEY", help="bearer token; it is not stored in the results"
    )
    text = "let responses end early, for a server that does not support ignore_eos"
    parser.add_argument("--stop-at-eos", action="store_true", help=text)
    for name in ("first-token", "between-tokens"):
        parser.add_argument(
            f"--max-{name}-ms", type=_positive, metavar="X", help="latency target for goodput"
        )


def _add_count(parser: argparse.ArgumentParser, flags: str, default: int, text: str) -> None:
    text += f" (default: {default})"
    parser.add_argument(*flags.split(), type=_count, default=default, metavar="N", help=text)


def _whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(text)


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")


def _api_key(text: str) -> str:
    try:
        return parse_secret(text)
    except ValueError as error:  # argparse would quote the key
        raise argparse.ArgumentTypeError(str(error)) from None


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def _url(text: str) -> str:
    try:
        parts = urlsplit(text)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return text
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a URL such as http://127.0.0.1:3000, got {text!r}")


def _program(text: str) -> Path:
    if (found := shutil.which(os.path.expanduser(text))) is None:
        raise argparse.ArgumentTypeError(f"cannot run {text!r}: give the path of the program")
    return Path(found).absolute()


def _writable_file(text: str) -> Path:
    """Checks an output path up front, so that minutes of measuring are not lost."""
    path = Path(text)
    if (
        path.is_dir()
        or not path.parent.is_dir()
        or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: name a file in a writable folder")
    return path
