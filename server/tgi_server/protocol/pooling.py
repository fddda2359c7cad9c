"""The messages about pooling models, which turn a whole text into a few numbers in one step."""

from typing import Literal

from msgspec import Struct

# The result of each task, in float32:
# - embed: the embedding, before any normalization at its end;
# - rerank: the logit of a pair of texts;
# - answer: each token's logit for the start of a span, and then each one's for its end.
PoolingTask = Literal["embed", "rerank", "answer"]


class Pooling(Struct, frozen=True, gc=False):
    """What a request asks of a pooling model."""

    task: PoolingTask  # an engine has at most one model for each
    type_ids: bytes = b""  # one for each token, or none if they are all 0
    skipped_tokens: int = 0  # those at the start that the embedding leaves out, though the others see them


class PoolingInfo(Struct, frozen=True, kw_only=True):
    """What the front end needs to know of a pooling model, mostly from sentence-transformers' files."""

    model_id: str
    model_sha: str | None = None
    fingerprint: str = ""  # of samples of its files, as a folder has no commit
    tokenizer_json: str
    vocab_size: int
    max_tokens: int  # of one input, with the tokenizer's own tokens
    lowercases: bool = False  # the text is lowercased before it is tokenized
    dimensions: int = 1  # of an embedding
    default_dimensions: int | None = None  # set if the checkpoint cuts its embeddings short
    normalizes: bool = False  # an embedding has length 1
    prompts: dict[str, str] = {}  # texts to put before an input, by name
    default_prompt_name: str | None = None
    pools_prompt: bool = True  # or else the prompt's tokens are skipped
    applies_sigmoid: bool = True  # a score is the sigmoid of its logit, rather than the logit
