"""The messages between the front end and an engine. The front end has validated all that they hold."""

from typing import Any, Literal

from msgspec import Struct

from tgi_server.protocol.pooling import Pooling, PoolingInfo, PoolingTask

FinishReason = Literal["length", "eos_token"]
StepKind = Literal["prefill", "decode"]

DEFAULT_TENANT = "default"  # of the --api-key keys, and of every request where there are no keys
MAX_BIASED_TOKENS = 1024
FIRST_GUEST_ID = 2**62  # a guest's request ids start here, which the front end's never reach


class Sampling(Struct, frozen=True, kw_only=True, cache_hash=True):
    """A request's sampling parameters. The defaults leave the logits alone, and choose greedily."""

    temperature: float = 0.0  # 0 is greedy: the filters and the seed then play no part
    top_k: int = 0  # 0 keeps all; below 2**31
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0  # transformers': once per id of the prompt and the answer
    frequency_penalty: float = 0.0  # OpenAI's: times an id's count in the answer
    presence_penalty: float = 0.0  # OpenAI's: once per id of the answer
    seed: int = 0  # unsigned, 64 bits
    bias_ids: tuple[int, ...] = ()  # distinct, and at most MAX_BIASED_TOKENS
    biases: tuple[float, ...] = ()  # added to their logits, before the penalties
    watermark: bool = False

    @property
    def has_penalty(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0


class Source(Struct, frozen=True, kw_only=True):
    """A request on a prefill replica whose KV blocks can be loaded from there."""

    address: str
    request_id: int


NO_IMAGES = "this model takes no images"


class ImageTokens(Struct, frozen=True):
    """What an image becomes in a prompt."""

    token_ids: tuple[int, ...]  # the tokens that replace the image token
    columns: int = 0  # its width in tokens, if their positions are a grid


class Image(Struct, frozen=True, kw_only=True):
    data: bytes  # its file
    places: tuple[int, ...]  # the positions in the prompt that it fills, in order
    columns: int = 0  # as in `ImageTokens`


class Beams(Struct, frozen=True, kw_only=True):
    width: int
    length_penalty: float = 1.0
    early_stopping: str = "false"  # "true", "false" or "never", as in transformers


class TokenRules(Struct, frozen=True, kw_only=True):
    """The tokens that an answer may have. A mask has one bit for each token, lowest first."""

    allowed: bytes  # a mask
    bad_words: tuple[tuple[int, ...], ...] = ()  # each of several tokens, whose last never follows the others
    ending: bytes = b""  # the mask of the tokens that end an answer
    min_tokens: int = 0  # that come before any of those


class ThinkingBudget(Struct, frozen=True, kw_only=True):
    """A limit on an answer's thinking, whose start and end the request's grammar captures."""

    max_tokens: int  # the length of the answer at which thinking must end
    end_ids: tuple[int, ...]  # the tokens that end it
    has_started: bool  # the prompt has begun it


class Request(Struct, frozen=True, kw_only=True):
    """One tokenized generation request, as the engine takes it."""

    id: int  # unique among the engine's live requests
    prompt_ids: tuple[int, ...]
    max_new_tokens: int  # counts `generated_ids`; 0 only reads the prompt
    sampling: Sampling = Sampling()
    generated_ids: tuple[int, ...] = ()  # the answer so far, when a request arrives half done
    top_n_tokens: int = 0
    score_prompt: bool = False
    ignore_eos: bool = False
    tenant: str = DEFAULT_TENANT  # tenants share the engine equally
    priority: int = 0  # among its tenant's requests, the lowest starts first
    cache_salt: str = ""  # requests share cache blocks only under the same salt
    grammar: str | None = None  # in llguidance's form; an end token then ends it, whatever `ignore_eos` says
    token_rules: TokenRules | None = None
    thinking_budget: ThinkingBudget | None = None
    traceparent: str | None = None  # W3C's header, for the span that the engine's spans belong to
    adapter: str = ""  # its version, which must be the salt too
    keeps_blocks: bool = False  # its KV blocks are retained after it ends, until it is cancelled
    source: Source | None = None  # has the blocks of all its known tokens but the last
    images: tuple[Image, ...] = ()  # their content must be in the salt
    beams: Beams | None = None  # it then has one output, with the hypotheses
    pooling: Pooling | None = None  # it then has one output, with `pooled`, and `max_new_tokens` is 0


class ScoredToken(Struct, frozen=True, omit_defaults=True, gc=False):
    id: int
    logprob: float
    top_ids: tuple[int, ...] = ()  # likeliest first; tokens that a filter removed are left out
    top_logprobs: tuple[float, ...] = ()


class Hypothesis(Struct, frozen=True):
    tokens: tuple[ScoredToken, ...]
    score: float
    finish_reason: FinishReason


class Output(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What one step produced for one request. An output with a `finish_reason` or an `error` is the last."""

    request_id: int
    token: ScoredToken | None = None  # None on an error, and when `max_new_tokens` is 0
    finish_reason: FinishReason | None = None
    error: str | None = None
    # On the first output only: the wait for its first step, the prompt's tokens that the prefix cache
    # supplied, and the prompt from its second token on.
    queued_seconds: float = 0.0
    cached_tokens: int = 0
    prompt_scores: tuple[ScoredToken, ...] = ()
    hypotheses: tuple[Hypothesis, ...] = ()  # the best first
    pooled: bytes = b""  # the result of a pooling task


class StepReport(Struct, frozen=True, kw_only=True):
    kind: StepKind
    requests: int
    seconds: float


class Status(Struct, frozen=True, kw_only=True):
    """The engine's gauges, and its counters since it started."""

    ready: bool = False
    warmup_progress: float = 0.0
    waiting: int = 0
    running: int = 0
    running_max_tokens: int = 0
    kv_cache_usage: float = 0.0  # share of the blocks that requests hold
    warmup_compilations: int = 0
    serving_compilations: int = 0
    cpu_fallbacks: int = 0  # operators that the card handed back to the host
    padding_tokens: int = 0
    prefix_hit_tokens: int = 0
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    prefill_tokens: int = 0
    imported_blocks: int = 0
    recomputed_blocks: int = 0  # of requests that came with a source
    host_saved_blocks: int = 0
    host_loaded_blocks: int = 0


class Update(Struct, frozen=True, kw_only=True):
    """The engine's message after each step, and whenever its status changes between steps."""

    status: Status
    outputs: tuple[Output, ...] = ()
    step: StepReport | None = None


class Command(Struct, frozen=True, kw_only=True):
    """The front end's message to an engine: requests to start and requests to cancel."""

    submit: tuple[Request, ...] = ()
    cancel: tuple[int, ...] = ()  # ids that have already finished are ignored


class BlockRange(Struct, frozen=True, kw_only=True):
    """The part of a request's block tables that a KV consumer asks of the producer."""

    request_id: int
    first: int
    end: int
    layout: str


class TokenizerFiles(Struct, frozen=True, kw_only=True):
    """The tokenizer as transformers builds it, so that the router needs neither it nor the Hub."""

    tokenizer_json: str
    chat_template: str | None = None
    tool_template: str | None = None  # of a model that keeps a second one for requests with tools
    special_tokens: dict[str, str] = {}  # the template's variables, such as bos_token
    template_defaults: dict[str, Any] = {}  # the operator's variables, which a request may replace
    eos_ids: tuple[int, ...] = ()  # every token that ends an answer


class EngineInfo(Struct, frozen=True, kw_only=True):
    """What the front end needs to know of an engine's model."""

    model_id: str
    model_sha: str | None = None
    model_fingerprint: str = ""  # of samples of its files, as a folder has no commit
    dtype: str
    device: str
    execution: str
    vocab_size: int
    max_input_tokens: int
    max_total_tokens: int
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int
    max_batch_size: int
    tokenizer: TokenizerFiles
    sampling_defaults: dict[str, int | float] = {}  # what generation_config.json recommends, unchecked
    adapters: dict[str, str] = {}  # the versions of those that the launch names
    generates: bool = True  # or else the model is one of `pooling`, and these are its limits
    pooling: dict[PoolingTask, PoolingInfo] = {}
    training_tokens: int = 0  # of the longest example
    image_token: str = ""  # holds the place of an image's embeddings; empty if the model takes none
    image_marker: str = ""  # what a chat template writes for an image
    image_expansion: str = ""  # what replaces the marker before tokenizing, if anything does
    image_refusal: str = NO_IMAGES  # why those are empty
