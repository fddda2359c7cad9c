"""The groups of settings. Each field is an environment variable, and most are flags, of the same name.

None means unset: the value then follows from the model and the device.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from tgi_server.config.socket_paths import DEFAULT_PREFIX

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Size = Annotated[int, Meta(ge=1, le=1024)]
Port = Annotated[int, Meta(ge=1, le=65535)]
DeviceName = Literal["auto", "cpu", "cuda", "hpu", "xla"]
Dtype = Literal["bfloat16", "float16", "float32"]
Execution = Literal["eager", "compile", "graphs"]
KvCacheDtype = Literal["fp8_e4m3fn", "fp8_e5m2", "int8"]
Quantize = Literal["fp8", "int8", "awq", "compressed-tensors", "gptq"]
WarmupMode = Literal["early", "full", "off"]

BLOCK_SIZE_MULTIPLE = 16
# As values of --quantize these only say what the checkpoint is.
STORED_QUANTIZATIONS = ("awq", "compressed-tensors", "gptq")


def _doc(text: str) -> Meta:
    return Meta(description=text)


def _variable(text: str) -> Meta:
    """For those of TGI's and tgi-gaudi's variables that have no flag."""
    return Meta(description=text, extra={"has_flag": False})


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Which model to load, and in which precision."""

    model_id: Annotated[str, _doc("Hub id or local folder of the model")]
    revision: Annotated[str | None, _doc("Hub branch, tag or commit")] = None
    trust_remote_code: Annotated[bool, _doc("run code that comes with the model")] = False
    huggingface_hub_cache: Annotated[str | None, _doc("folder of the Hub cache")] = None
    weights_cache_override: Annotated[str | None, _doc("folder to take the weights from")] = None
    tokenizer_config_path: Annotated[
        str | None, _doc("a tokenizer_config.json to take the chat template from")
    ] = None
    tokenizer_override: Annotated[str | None, _doc("Hub id or folder to take the tokenizer from")] = None
    config_override: Annotated[str | None, _doc("a JSON object of values to change in config.json")] = None
    random_weights: Annotated[bool, _doc("load no weights, for sizing and benchmarks")] = False
    rope_scaling: Annotated[Literal["linear"] | None, _doc("replace the model's RoPE scaling")] = None
    rope_factor: Annotated[
        Annotated[float, Meta(ge=1, le=1024)] | None, _doc("how far RoPE and the context are stretched")
    ] = None
    dtype: Annotated[Dtype | None, _doc("precision of the weights and the KV cache")] = None
    quantize: Annotated[Quantize | None, _doc("8-bit weights: fp8 on Gaudi, int8 on the CPU")] = None
    quant_config: Annotated[str | None, _variable("Intel Neural Compressor's JSON file, for FP8")] = None


class PlatformConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The device, its memory, and how steps are compiled for it."""

    device: Annotated[DeviceName, _doc("where the model runs; auto: a card if there is one")] = "auto"
    execution: Annotated[Execution | None, _doc("how a step runs; unset: the fastest that works")] = None
    disable_custom_kernels: Annotated[bool, _doc("use only torch's own operators")] = False
    device_memory: Annotated[
        Annotated[int, Meta(ge=1)] | None, _doc("memory to plan for, such as 96GiB; unset: what is free")
    ] = None
    cuda_memory_fraction: Annotated[
        float, Meta(ge=0.01, le=1), _doc("share of that memory to use, on any device")
    ] = 1.0
    compile_cache: Annotated[str | None, _doc("folder for compiled code; unset: ~/.cache/tgi-hpu")] = None
    rebuild_compile_cache: Annotated[bool, _doc("discard the device's compiled code at the start")] = False
    warmup: Annotated[
        WarmupMode, _doc("early: ready once every request has a warm shape; full: once all are warm")
    ] = "early"
    warmup_enabled: Annotated[bool, _variable("false is --warmup off")] = True


class ParallelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Tensor, pipeline and data parallelism, and disaggregated prefill."""

    sharded: Annotated[bool | None, _doc("true without --num-shard: shard over all the cards")] = None
    num_shard: Annotated[Size | None, _doc("ranks that share each layer's tensors")] = None
    pipeline_parallel_size: Annotated[Size, _doc("stages that share out the layers")] = 1
    data_parallel_size: Annotated[Size, _doc("replicas of the model")] = 1
    prefill_replicas: Annotated[int, Meta(ge=0), _doc("those of them that only read prompts")] = 0
    device_ids: Annotated[tuple[int, ...], _doc("the cards to use, as 4,5,6,7; on the CPU, processors")] = ()
    ray_address: Annotated[str | None, _doc("Ray cluster to place the ranks on: HOST:PORT, or auto")] = None


class SchedulerConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The token limits of a request and of a batch, and speculative decoding."""

    max_input_tokens: Annotated[Count | None, _doc("longest prompt")] = None
    max_total_tokens: Annotated[Count | None, _doc("longest prompt plus answer")] = None
    max_batch_prefill_tokens: Annotated[Count | None, _doc("prompt tokens in one step")] = None
    max_batch_total_tokens: Annotated[Count | None, _doc("tokens in the KV cache")] = None
    max_batch_size: Annotated[Count | None, _doc("requests that run at once")] = None
    speculate: Annotated[
        int, Meta(ge=0, le=16), _doc("tokens to draft from the request's own text, and check in one step")
    ] = 0


class CacheConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The paged KV cache and prefix caching."""

    block_size: Annotated[Count | None, _doc("tokens in a cache block, a multiple of 16")] = None
    kv_cache_dtype: Annotated[KvCacheDtype | None, _doc("an 8-bit KV cache, of half the size")] = None
    prefix_caching: Annotated[bool, _doc("reuse the cache blocks of earlier requests")] = True


class BucketConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The static buckets to which steps are padded."""

    batch_bucket_size: Annotated[Count | None, _doc("decode rows are rounded up to a multiple")] = None
    prefill_batch_bucket_size: Annotated[
        Count | None, _doc("prompts that end in one step are rounded up to a multiple")
    ] = None
    pad_sequence_to_multiple_of: Annotated[
        Count | None, _doc("prompt tokens in one step are rounded up to a multiple")
    ] = None
    prefill_buckets: Annotated[tuple[str, ...], _doc("shapes by hand, each as TOKENS[xBLOCKS]")] = ()
    decode_buckets: Annotated[tuple[str, ...], _doc("shapes by hand, each as ROWS[xBLOCKS]")] = ()
    minimal_buckets: Annotated[bool, _doc("of the planned shapes, keep only those that are needed")] = False
    tuned_shapes: Annotated[bool, _doc("use the shapes that `plan --tune` stored, if it has")] = True


class SamplingConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The sampling settings that apply to every request."""

    watermark_gamma: Annotated[
        float, Meta(ge=0, le=1), _doc("share of the vocabulary that a watermark favours")
    ] = 0.5
    watermark_delta: Annotated[float, Meta(ge=-100, le=100), _doc("what it adds to their logits")] = 2.0
    max_top_n_tokens: Annotated[int, Meta(ge=0), _doc("alternatives reported for a token")] = 20
    disable_grammar_support: Annotated[bool, _doc("refuse grammars, response formats and tools")] = False
    text_generation_server_ignore_eos_token: Annotated[bool, _variable("never stop at an end token")] = False


class LoRAConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The LoRA adapters to serve."""

    lora_adapters: Annotated[tuple[str, ...], _doc("adapters to serve, each as ID[=PATH][@REVISION]")] = ()
    max_loras: Annotated[Size, _doc("adapters in one step; more wait in host memory")] = 8
    max_lora_rank: Annotated[Size | None, _doc("largest rank; unset: 16, or that of those given")] = None
    adapter_dir: Annotated[str | None, _doc("turns live loading on: the one folder that it can reach")] = None


class TrainingConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Fine-tuning of LoRA adapters while serving."""

    fine_tuning: Annotated[bool, _doc("take fine-tuning jobs, and keep them in --adapter-dir")] = False
    max_stored_bytes: Annotated[
        int, Meta(ge=1), _doc("total size of the uploads kept in --adapter-dir, such as 10GiB")
    ] = 10 * 2**30
    max_training_tokens: Annotated[
        int, Meta(ge=16, le=2**17), _doc("longest example, and tokens in one pass of training")
    ] = 512
    training_defer_seconds: Annotated[
        float, Meta(ge=0, le=3600), _doc("how long a request may wait for training; 0: train only when idle")
    ] = 1.0
    training_pause_seconds: Annotated[
        Annotated[float, Meta(ge=0, le=3600)] | None,
        _doc("longest wait between a stream's tokens while training; unset: a tenth of that"),
    ] = None
    training_shares_passes: Annotated[bool, _doc("prompts join a forward pass of training")] = False


class MultimodalConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The limits on images, and where they may come from."""

    max_images: Annotated[int, Meta(ge=0, le=1024), _doc("images in a prompt")] = 8
    max_image_bytes: Annotated[Count, _doc("bytes in an image's file")] = 20_000_000
    max_image_pixels: Annotated[Count, _doc("pixels in an image")] = 25_000_000
    allow_private_image_urls: Annotated[bool, _doc("fetch images from private addresses too")] = False
    image_dir: Annotated[str | None, _doc("the one folder that an image's file: URL can reach")] = None


class ServerConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The HTTP server and its limits on requests."""

    hostname: Annotated[str, _doc("IP address or host name to listen on")] = "0.0.0.0"
    port: Annotated[int, Meta(ge=1, le=65535), _doc("HTTP port")] = 3000
    prometheus_port: Annotated[Port | None, _doc("a second port, which serves /metrics alone")] = None
    shard_uds_path: Annotated[str, _doc("the static benchmark finds the engine at this plus -0")] = (
        DEFAULT_PREFIX
    )
    api_key: Annotated[tuple[str, ...], _doc("bearer token that clients must send; repeatable")] = ()
    cors_allow_origin: Annotated[
        tuple[str, ...], _doc("an origin whose pages may call; repeatable; unset: any")
    ] = ()
    max_concurrent_requests: Annotated[Count, _doc("requests beyond this get 429")] = 128
    max_best_of: Annotated[Count, _doc("largest best_of")] = 2
    max_stop_sequences: Annotated[int, Meta(ge=0), _doc("stop strings in a request")] = 64
    max_client_batch_size: Annotated[Count, _doc("prompts in one completions request")] = 128
    validation_workers: Annotated[Count, _doc("threads that tokenize")] = 2
    payload_limit: Annotated[Count, _doc("bytes in a request body")] = 2_000_000
    request_timeout: Annotated[Count, _doc("seconds that a request may take, waiting included")] = 3600
    client_timeout: Annotated[Count, _doc("seconds for a client to send a request, or to read on")] = 120
    skip_tokenizer_in_tgi: Annotated[bool, _variable("TGI's routes take and give ids, not text")] = False
    compute_type: Annotated[str | None, _variable("the x-compute-type header")] = None
    aip_http_port: Annotated[Port | None, _variable("Vertex AI's port, which overrules --port")] = None
    aip_predict_route: Annotated[str | None, _variable("Vertex AI's route for predictions")] = None
    aip_health_route: Annotated[str | None, _variable("Vertex AI's route for health")] = None


class SupervisionConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Engine restarts and shutdown."""

    engine_stall_timeout: Annotated[
        int, Meta(ge=2), _doc("seconds without progress after which the engine is restarted")
    ] = 30
    max_engine_restarts: Annotated[int, Meta(ge=0), _doc("restarts in a row before giving up")] = 10
    graceful_termination_timeout: Annotated[
        int, Meta(ge=0), _doc("seconds that running requests get after SIGTERM")
    ] = 90


class ObservabilityConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Logs, traces and the profiler."""

    json_output: Annotated[bool, _doc("log JSON lines")] = False
    log_level: Annotated[str, _doc("debug, info, warn or error")] = "info"
    env: Annotated[bool, _doc("log the versions, the hardware and the settings")] = False
    otlp_endpoint: Annotated[str | None, _doc("OTLP gRPC collector to send traces to")] = None
    otlp_service_name: Annotated[str, _doc("the service's name in them")] = "text-generation-inference.router"
    prof_waitstep: Annotated[int, Meta(ge=0), _variable("steps before the profiler starts")] = 0
    prof_warmupstep: Annotated[int, Meta(ge=0), _variable("steps that it then discards")] = 0
    prof_step: Annotated[int, Meta(ge=0), _variable("steps that it records")] = 0
    prof_path: Annotated[str, _variable("folder for the trace")] = "/tmp/hpu_profile"
    prof_ranks: Annotated[tuple[int, ...], _variable("ranks that profile")] = (0,)
    prof_record_shapes: Annotated[bool, _variable("record the operators' shapes")] = False


class GaudiConfig(msgspec.Struct, frozen=True, kw_only=True):
    """tgi-gaudi's variables for the card's execution modes."""

    pt_hpu_lazy_mode: Annotated[bool | None, _variable("lazy mode, and not torch.compile")] = None
    enable_hpu_graph: Annotated[bool | None, _variable("HPU graphs, in lazy mode")] = None
    limit_hpu_graph: Annotated[bool | None, _variable("keep prefill out of graphs")] = None
    use_flash_attention: Annotated[bool | None, _variable("FusedSDPA in prefill; unset: on")] = None
    flash_attention_recompute: Annotated[bool | None, _variable("it keeps no scores; unset: on")] = None
