"""POST /v1/embeddings, OpenAI's route, with vLLM's further fields."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.http.bodies import read_generation_body
from tgi_server.entrypoints.http.pooling import shared
from tgi_server.entrypoints.http.pooling.shared import Inputs, PoolingUsage, VllmBody, listed_inputs
from tgi_server.frontend.pooling import tasks
from tgi_server.frontend.pooling.call import PoolingCall
from tgi_server.frontend.pooling.inputs import Wording
from tgi_server.frontend.pooling.model import Vector

_WORDING = Wording("`input[{}]`")


class EmbeddingRequest(VllmBody, kw_only=True):
    input: Inputs
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    normalize: bool | None = None
    embed_dtype: Literal["float32"] | None = None
    endianness: Literal["native", "little"] | None = None


class Embedding(Struct):
    index: int
    embedding: list[float] | bytes  # the bytes, of little-endian float32, are written in base64
    object: str = "embedding"


class EmbeddingList(Struct):
    model: str
    data: list[Embedding]
    usage: PoolingUsage
    object: str = "list"


async def embeddings(request: Request) -> Response:
    body = await read_generation_body(request, EmbeddingRequest)
    return await answer(shared.new_call(request, "embed", body), body)


async def answer(call: PoolingCall, body: EmbeddingRequest) -> Response:
    inputs = listed_inputs(body.input, "input")
    results = await tasks.embed(call, inputs, body.input_options(), _WORDING, [body.dimensions])
    return await shared.reply(call, lambda: _embedding_list(call, body, results))


def check(call: PoolingCall, body: EmbeddingRequest) -> None:
    """Raises the errors that `answer` would, without running the model."""
    inputs = listed_inputs(body.input, "input")
    tasks.encode_texts(call.model, inputs, body.input_options(), _WORDING, [body.dimensions])


def _embedding_list(call: PoolingCall, body: EmbeddingRequest, results: Sequence[Vector]) -> EmbeddingList:
    normalize, data = body.use_activation if body.normalize is None else body.normalize, []
    is_base64 = body.encoding_format == "base64"
    for index, pooled in enumerate(results):
        vector = call.model.embedding(pooled, body.dimensions, normalize)
        data.append(Embedding(index, vector.astype("<f4").tobytes() if is_base64 else vector.tolist()))
    return EmbeddingList(call.model.names[0], data, PoolingUsage.of(call))
