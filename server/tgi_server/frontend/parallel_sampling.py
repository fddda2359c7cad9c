"""Several answers to one prompt, which is checked and tokenized once."""

import hashlib
import struct

from msgspec.structs import replace

from tgi_server.frontend.validation import ValidRequest


def copy_request(valid: ValidRequest, request_id: int, number: int) -> ValidRequest:
    """Returns a further request for the same prompt, which only the first request scores.

    The seed is hashed with the copy's number. Were they added, nearby seeds would share answers.
    """
    sampling = valid.request.sampling
    if sampling.temperature:
        digest = hashlib.blake2b(struct.pack("<QQ", sampling.seed, number), digest_size=8).digest()
        sampling = replace(sampling, seed=int.from_bytes(digest, "little"))
    return replace(
        valid, request=replace(valid.request, id=request_id, sampling=sampling, score_prompt=False)
    )
