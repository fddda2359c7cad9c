"""The settings, by group. Each field is an environment variable of the same name, and most are also flags.

A value of None means that the setting is unset, and follows from the model and the device.
"""

import enum
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
NonNegative = Annotated[int, Meta(ge=0)]
Size = Annotated[int, Meta(ge=1, le=1024)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Bytes = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(ge=0, le=3600)]
DeviceName = Literal["auto", "cpu", "cuda", "hpu", "xla"]
Dtype = Literal["bfloat16", "float16", "float32"]
Execution = Literal["eager", "compile", "graphs"]
KvCacheDtype = Literal["fp8_e4m3fn", "fp8_e5m2", "int8"]
Quantize = Literal["fp8", "int8", "int4", "awq", "compressed-tensors", "gptq"]
WarmupMode = Literal["early", "full", "off"]

BLOCK_SIZE_MULTIPLE = 16
MTP = "mtp"  # as --draft-model, the checkpoint's own multi-token prediction layers
# As values of --quantize, these only say how the checkpoint is stored.
STORED_QUANTIZATIONS = ("awq", "compressed-tensors", "gptq")


class Tag(enum.Flag):
    """Marks the settings that some part of the program treats alike. `settings_tagged` lists them."""

    NONE = 0
    NO_FLAG = enum.auto()  # TGI or tgi-gaudi has it only as a variable
    SECRET = enum.auto()  # an error does not quote its value
    MANY_WORDS = enum.auto()  # its flag takes several values in a row, as in vLLM
    SERVER_ONLY = enum.auto()  # `LLM` and `batch` refuse it
    TGI_ROUTER = enum.auto()  # under TGI's own launcher, TGI's router applies it and the shard ignores it
    # An artifact stores these three sets, so changing one changes the artifact format.
    ARTIFACT_MODEL = enum.auto()  # applies wherever the artifact runs
    ARTIFACT_DEVICE = enum.auto()  # applies on the kind of device that it was compiled for
    ARTIFACT_LIMIT = enum.auto()  # these depend on one another, so they apply together or not at all


class Option(NamedTuple):
    """A setting's help text, its tags and its other spellings."""

    help: str
    tags: Tag = Tag.NONE
    short_flag: str | None = None
    older_name: str | None = None


_ROUTER = Tag.SERVER_ONLY | Tag.TGI_ROUTER
_SERVER_VARIABLE = Tag.SERVER_ONLY | Tag.NO_FLAG
_DEVICE_VARIABLE = Tag.ARTIFACT_DEVICE | Tag.NO_FLAG


class ModelConfig(Struct, frozen=True, kw_only=True):
    """Which model to load, and in which precision."""

    model_id: Annotated[str, Option("Hub id or local folder of the model")]
    revision: Annotated[str | None, Option("Hub branch, tag or commit of the model")] = None
    trust_remote_code: Annotated[bool, Option("run the Python code that comes with the model")] = False
    huggingface_hub_cache: Annotated[str | None, Option("folder of the Hub's download cache")] = None
    weights_cache_override: Annotated[str | None, Option("folder to read the weights from")] = None
    tokenizer_config_path: Annotated[
        str | None, Option("a tokenizer_config.json to take the chat template from", Tag.ARTIFACT_MODEL)
    ] = None
    chat_template: Annotated[
        str | None, Option("a Jinja file, or its text, to replace the chat template", Tag.ARTIFACT_MODEL)
    ] = None
    default_chat_template_kwargs: Annotated[
        str | None, Option("JSON object of default variables for the chat template", Tag.ARTIFACT_MODEL)
    ] = None
    tokenizer_override: Annotated[str | None, Option("Hub id or folder to take the tokenizer from")] = None
    config_override: Annotated[str | None, Option("JSON object of values to change in config.json")] = None
    random_weights: Annotated[
        bool, Option("use random weights, for sizing and benchmarks", Tag.ARTIFACT_MODEL)
    ] = False
    rope_scaling: Annotated[
        Literal["linear"] | None, Option("replace the model's RoPE scaling", Tag.ARTIFACT_MODEL)
    ] = None
    rope_factor: Annotated[
        Annotated[float, Meta(ge=1, le=1024)] | None,
        Option("RoPE scaling factor, which also multiplies the context length", Tag.ARTIFACT_MODEL),
    ] = None
    dtype: Annotated[
        Dtype | None, Option("precision of the weights and the KV cache", Tag.ARTIFACT_DEVICE)
    ] = None
    quantize: Annotated[
        Quantize | None,
        Option(
            "quantize the weights: fp8 on Gaudi, int8 or int4 on the CPU; others name a checkpoint's format",
            Tag.ARTIFACT_DEVICE,
        ),
    ] = None
    quant_config: Annotated[
        str | None, Option("Intel Neural Compressor's JSON file, for calibrated FP8", _DEVICE_VARIABLE)
    ] = None


class PlatformConfig(Struct, frozen=True, kw_only=True):
    """The device, its memory, and how steps are compiled and warmed up on it."""

    device: Annotated[DeviceName, Option("where the model runs; auto tries Gaudi, CUDA, then the CPU")] = (
        "auto"
    )
    execution: Annotated[
        Execution | None,
        Option(
            "run eagerly, with torch.compile, or by replaying captured graphs (default: the device's choice)",
            Tag.ARTIFACT_DEVICE,
        ),
    ] = None
    disable_custom_kernels: Annotated[bool, Option("use only torch's own operators", Tag.ARTIFACT_DEVICE)] = (
        False
    )
    device_memory: Annotated[
        Bytes | None, Option("device memory to plan for, such as 96GiB (default: what is free)")
    ] = None
    cuda_memory_fraction: Annotated[
        float,
        Meta(ge=0.01, le=1),
        Option("fraction of the device memory to use, on any device", older_name="hpu_memory_fraction"),
    ] = 1.0
    compile_cache: Annotated[str | None, Option("folder for compiled code (default: ~/.cache/tgi-hpu)")] = (
        None
    )
    rebuild_compile_cache: Annotated[bool, Option("discard the device's compiled code at startup")] = False
    warmup: Annotated[
        WarmupMode,
        Option("early: ready once any request fits a warmed bucket; full: once all buckets are warmed"),
    ] = "early"
    warmup_enabled: Annotated[bool, Option("false means --warmup off", Tag.NO_FLAG)] = True


class ParallelConfig(Struct, frozen=True, kw_only=True):
    """Tensor, pipeline and data parallelism, and disaggregated prefill."""

    sharded: Annotated[
        bool | None, Option("without --num-shard, true uses tensor parallelism over all the cards")
    ] = None
    num_shard: Annotated[
        Size | None, Option("tensor parallelism: the ranks that each layer is split over")
    ] = None
    enable_expert_parallel: Annotated[
        bool, Option("expert parallelism: each of those ranks has whole experts, and not a slice of all")
    ] = False
    pipeline_parallel_size: Annotated[
        Size, Option("pipeline parallelism: the stages that the layers are divided into", short_flag="-pp")
    ] = 1
    data_parallel_size: Annotated[
        Size, Option("data parallelism: the replicas of the model", short_flag="-dp")
    ] = 1
    prefill_replicas: Annotated[
        NonNegative, Option("disaggregated prefill: how many of the replicas only prefill")
    ] = 0
    device_ids: Annotated[
        tuple[int, ...], Option("the cards to use, such as 4,5,6,7; on the CPU, the processors")
    ] = ()
    ray_address: Annotated[str | None, Option("Ray cluster to place the ranks on: HOST:PORT, or auto")] = None


class SchedulerConfig(Struct, frozen=True, kw_only=True):
    """The token limits of a request and of a batch, and speculative decoding."""

    max_input_tokens: Annotated[
        Count | None, Option("maximum tokens in a prompt", Tag.ARTIFACT_LIMIT, older_name="max_input_length")
    ] = None
    max_total_tokens: Annotated[
        Count | None,
        Option(
            "maximum tokens in a prompt plus its output (default: the model's context or the most that fits; "
            "4096 if another token limit is given)",
            Tag.ARTIFACT_LIMIT,
        ),
    ] = None
    max_batch_prefill_tokens: Annotated[
        Count | None,
        Option("maximum prompt tokens in one step; longer prompts are chunked", Tag.ARTIFACT_LIMIT),
    ] = None
    max_batch_total_tokens: Annotated[
        Count | None, Option("size of the KV cache, in tokens", Tag.ARTIFACT_LIMIT)
    ] = None
    max_batch_size: Annotated[
        Count | None, Option("maximum requests that run at once", Tag.ARTIFACT_LIMIT)
    ] = None
    speculate: Annotated[
        int,
        Meta(ge=0, le=16),
        Option(
            "speculative decoding: the most draft tokens per step, from --draft-model or by n-gram lookup",
            Tag.ARTIFACT_DEVICE,
        ),
    ] = 0
    draft_model: Annotated[
        str | None,
        Option(
            "a small model or an EAGLE-3 head, as a folder or ID[@REVISION]; or mtp, the model's own layers"
        ),
    ] = None
    draft_quantize: Annotated[
        Literal["int8", "int4"] | None, Option("quantize the draft model's weights, on the CPU")
    ] = None


class CacheConfig(Struct, frozen=True, kw_only=True):
    """The paged KV cache and prefix caching."""

    block_size: Annotated[
        Count | None, Option("tokens in a KV cache block, a multiple of 16", Tag.ARTIFACT_LIMIT)
    ] = None
    kv_cache_dtype: Annotated[
        KvCacheDtype | None, Option("quantize the KV cache to 8 bits", Tag.ARTIFACT_DEVICE)
    ] = None
    prefix_caching: Annotated[
        bool, Option("reuse the KV cache blocks of earlier requests", older_name="use_prefix_caching")
    ] = True
    kv_offload_size: Annotated[
        Bytes | None, Option("host memory for the blocks that a replica's prefix cache evicts, such as 64GiB")
    ] = None


class BucketConfig(Struct, frozen=True, kw_only=True):
    """The static buckets to which steps are padded."""

    batch_bucket_size: Annotated[
        Count | None, Option("pad the decode batch size to a multiple of this", Tag.ARTIFACT_LIMIT)
    ] = None
    prefill_batch_bucket_size: Annotated[
        Count | None,
        Option("pad the number of prompts that end in a step to a multiple of this", Tag.ARTIFACT_LIMIT),
    ] = None
    pad_sequence_to_multiple_of: Annotated[
        Count | None, Option("pad a step's prompt tokens to a multiple of this", Tag.ARTIFACT_LIMIT)
    ] = None
    prefill_buckets: Annotated[
        tuple[str, ...], Option("manual prefill buckets, each as TOKENS[xBLOCKS]", Tag.ARTIFACT_LIMIT)
    ] = ()
    decode_buckets: Annotated[
        tuple[str, ...], Option("manual decode buckets, each as ROWS[xBLOCKS]", Tag.ARTIFACT_LIMIT)
    ] = ()
    minimal_buckets: Annotated[
        bool, Option("plan only the buckets without which some request could not run", Tag.ARTIFACT_LIMIT)
    ] = False
    tuned_shapes: Annotated[bool, Option("use the buckets that `plan --tune` has stored, if any")] = True


class SamplingConfig(Struct, frozen=True, kw_only=True):
    """The sampling settings that apply to every request."""

    generation_config: Annotated[
        Literal["auto", "vllm"],
        Option("auto: a chat's sampling defaults come from generation_config.json; vllm: they are neutral"),
    ] = "auto"
    watermark_gamma: Annotated[
        float, Meta(ge=0, le=1), Option("fraction of the vocabulary that watermarking favours")
    ] = 0.5
    watermark_delta: Annotated[
        float, Meta(ge=-100, le=100), Option("what watermarking adds to the favoured tokens' logits")
    ] = 2.0
    max_top_n_tokens: Annotated[
        NonNegative, Option("maximum top_n_tokens or top_logprobs of a request", Tag.ARTIFACT_MODEL)
    ] = 20
    disable_grammar_support: Annotated[
        bool, Option("turn structured output off: refuse grammars, response formats and tools")
    ] = False
    text_generation_server_ignore_eos_token: Annotated[
        bool, Option("never stop at an end-of-sequence token", Tag.NO_FLAG)
    ] = False


class LoRAConfig(Struct, frozen=True, kw_only=True):
    """The LoRA adapters to serve."""

    lora_adapters: Annotated[
        tuple[str, ...], Option("LoRA adapters to serve, each as ID[=PATH][@REVISION]", Tag.ARTIFACT_MODEL)
    ] = ()
    enable_lora: Annotated[
        bool, Option("keep room for adapters that a program loads later", Tag.ARTIFACT_MODEL)
    ] = False
    max_loras: Annotated[
        Size, Option("maximum adapters in one step; the others wait in host memory", Tag.ARTIFACT_MODEL)
    ] = 8
    max_lora_rank: Annotated[
        Size | None,
        Option("maximum LoRA rank (default: 16, or the largest of --lora-adapters)", Tag.ARTIFACT_MODEL),
    ] = None
    adapter_dir: Annotated[
        str | None, Option("allow adapters to be loaded at run time, from this folder only", Tag.SERVER_ONLY)
    ] = None


class TrainingConfig(Struct, frozen=True, kw_only=True):
    """Fine-tuning of LoRA adapters while serving."""

    fine_tuning: Annotated[
        bool, Option("accept fine-tuning jobs, and keep them in --adapter-dir", Tag.SERVER_ONLY)
    ] = False
    max_stored_bytes: Annotated[
        Bytes, Option("maximum total size of a tenant's uploads, such as 10GiB", Tag.SERVER_ONLY)
    ] = 10 * 2**30
    max_training_tokens: Annotated[
        int,
        Meta(ge=16, le=2**17),
        Option("maximum tokens in a training example, and in one training pass", Tag.SERVER_ONLY),
    ] = 512
    training_defer_seconds: Annotated[
        Seconds,
        Option("seconds that a request may wait for training; 0 trains only when idle", Tag.SERVER_ONLY),
    ] = 1.0
    training_pause_seconds: Annotated[
        Seconds | None,
        Option(
            "seconds that training may pause a stream (default: a tenth of --training-defer-seconds)",
            Tag.SERVER_ONLY,
        ),
    ] = None
    training_shares_passes: Annotated[
        bool, Option("prefill prompts in the same forward pass as training examples", Tag.SERVER_ONLY)
    ] = False


class MultimodalConfig(Struct, frozen=True, kw_only=True):
    """The limits on images, and where they may come from."""

    max_images: Annotated[int, Meta(ge=0, le=1024), Option("maximum images in a prompt")] = 8
    max_image_bytes: Annotated[Count, Option("maximum bytes in an image file")] = 20_000_000
    max_image_pixels: Annotated[Count, Option("maximum pixels in an image")] = 25_000_000
    max_image_tokens: Annotated[Count, Option("maximum tokens of an image that is encoded whole")] = 4096
    allow_private_image_urls: Annotated[bool, Option("also fetch images from private addresses")] = False
    image_dir: Annotated[str | None, Option("allow file: image URLs, within this folder only")] = None


class PoolingConfig(Struct, frozen=True, kw_only=True):
    """Embedding models and rerankers."""

    embedding_model: Annotated[
        str | None, Option("an embedding model to serve beside --model-id: a folder, or ID[@REVISION]")
    ] = None
    reranker_model: Annotated[
        str | None, Option("a reranker to serve beside --model-id: a folder, or ID[@REVISION]")
    ] = None
    max_pooling_tokens: Annotated[
        Count | None, Option("maximum tokens in an input of those (default: the model's own, up to 8192)")
    ] = None
    model_task: Annotated[
        Literal["auto", "generate", "pooling"],
        Option("whether --model-id generates text or is a pooling model; auto follows its files"),
    ] = "auto"


class ServerConfig(Struct, frozen=True, kw_only=True):
    """The HTTP server and its limits on requests."""

    hostname: Annotated[str, Option("IP address or host name to listen on", _ROUTER)] = "0.0.0.0"
    port: Annotated[Port, Option("HTTP port", _ROUTER, short_flag="-p")] = 3000
    prometheus_port: Annotated[
        Port | None, Option("a second port, which serves only /metrics", Tag.SERVER_ONLY)
    ] = None
    served_model_name: Annotated[
        tuple[str, ...],
        Option(
            "the model's names on /v1; replies have the first (default: --model-id)", _ROUTER | Tag.MANY_WORDS
        ),
    ] = ()
    shard_uds_path: Annotated[
        str, Option("the static benchmark finds the engine's Unix socket at this path plus -0")
    ] = "/tmp/text-generation-server"
    api_key: Annotated[
        tuple[str, ...],
        Option("bearer token that clients must send; repeatable", Tag.SERVER_ONLY | Tag.SECRET),
    ] = ()
    api_keys_file: Annotated[
        str | None, Option("YAML file of named API keys and their limits; it is reloaded", Tag.SERVER_ONLY)
    ] = None
    cors_allow_origin: Annotated[
        tuple[str, ...], Option("origin that CORS allows; repeatable (default: any)", _ROUTER)
    ] = ()
    max_concurrent_requests: Annotated[Count, Option("maximum requests in progress; more get status 429")] = (
        128
    )
    max_best_of: Annotated[Count, Option("maximum best_of of a request", _ROUTER)] = 2
    max_stop_sequences: Annotated[
        NonNegative, Option("maximum stop sequences of a request", Tag.TGI_ROUTER)
    ] = 64
    max_client_batch_size: Annotated[Count, Option("maximum prompts in one completions request", _ROUTER)] = (
        128
    )
    validation_workers: Annotated[Count, Option("threads that tokenize and validate requests", _ROUTER)] = 2
    payload_limit: Annotated[Count, Option("maximum bytes in a request body", _ROUTER)] = 2_000_000
    request_timeout: Annotated[
        Count, Option("seconds that a request may take, including its time in the queue", Tag.SERVER_ONLY)
    ] = 3600
    client_timeout: Annotated[
        Count, Option("seconds for a client to send its request, or to read more of a reply", Tag.SERVER_ONLY)
    ] = 120
    skip_tokenizer_in_tgi: Annotated[
        bool, Option("TGI's routes take and return token ids instead of text", _SERVER_VARIABLE)
    ] = False
    compute_type: Annotated[str | None, Option("value of the x-compute-type header", _SERVER_VARIABLE)] = None
    aip_http_port: Annotated[
        Port | None, Option("Vertex AI's port, which overrides --port", _SERVER_VARIABLE)
    ] = None
    aip_predict_route: Annotated[str | None, Option("Vertex AI's prediction route", _SERVER_VARIABLE)] = None
    aip_health_route: Annotated[str | None, Option("Vertex AI's health route", _SERVER_VARIABLE)] = None

    @property
    def has_keys(self) -> bool:
        return bool(self.api_key) or self.api_keys_file is not None


class SupervisionConfig(Struct, frozen=True, kw_only=True):
    """Engine restarts and shutdown."""

    engine_stall_timeout: Annotated[
        int, Meta(ge=2), Option("seconds without progress after which an engine is restarted")
    ] = 30
    max_engine_restarts: Annotated[NonNegative, Option("maximum restarts of an engine in a row")] = 10
    graceful_termination_timeout: Annotated[
        NonNegative,
        Option("seconds that running requests get to finish after SIGTERM", _ROUTER, short_flag="-g"),
    ] = 90


class ObservabilityConfig(Struct, frozen=True, kw_only=True):
    """Logs, traces and the profiler."""

    json_output: Annotated[bool, Option("write the log as JSON lines")] = False
    log_level: Annotated[str, Option("debug, info, warn or error")] = "info"
    disable_log_requests: Annotated[bool, Option("do not log a line for each request")] = False
    disable_log_stats: Annotated[bool, Option("do not log the throughput")] = False
    env: Annotated[bool, Option("log the versions, the hardware and the settings", short_flag="-e")] = False
    otlp_endpoint: Annotated[
        str | None,
        Option("OTLP gRPC collector to send OpenTelemetry traces to", Tag.SERVER_ONLY | Tag.SECRET),
    ] = None
    otlp_service_name: Annotated[str, Option("service name in the traces", Tag.SERVER_ONLY)] = (
        "text-generation-inference.router"
    )
    prof_waitstep: Annotated[NonNegative, Option("steps before the profiler starts", Tag.NO_FLAG)] = 0
    prof_warmupstep: Annotated[NonNegative, Option("first steps that the profiler discards", Tag.NO_FLAG)] = 0
    prof_step: Annotated[NonNegative, Option("steps that the profiler records", Tag.NO_FLAG)] = 0
    prof_path: Annotated[str, Option("folder for the profiler's trace", Tag.NO_FLAG)] = "/tmp/hpu_profile"
    prof_ranks: Annotated[tuple[int, ...], Option("ranks to profile", Tag.NO_FLAG)] = (0,)
    prof_record_shapes: Annotated[bool, Option("record the operators' input shapes", Tag.NO_FLAG)] = False


class GaudiConfig(Struct, frozen=True, kw_only=True):
    """tgi-gaudi's variables for the card's execution modes. They have no effect on another device."""

    pt_hpu_lazy_mode: Annotated[
        bool | None, Option("use lazy mode instead of torch.compile", _DEVICE_VARIABLE)
    ] = None
    enable_hpu_graph: Annotated[bool | None, Option("use HPU graphs, in lazy mode", _DEVICE_VARIABLE)] = None
    limit_hpu_graph: Annotated[bool | None, Option("keep prefill out of HPU graphs", _DEVICE_VARIABLE)] = None
    use_flash_attention: Annotated[
        bool | None, Option("use FusedSDPA in prefill (default: true)", _DEVICE_VARIABLE)
    ] = None
    flash_attention_recompute: Annotated[
        bool | None, Option("FusedSDPA keeps no attention scores (default: true)", _DEVICE_VARIABLE)
    ] = None
