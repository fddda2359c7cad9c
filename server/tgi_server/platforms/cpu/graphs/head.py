"""Runs a model's final norm, head and logit scaling by graph replay."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from tgi_server.layers.decoder import Head
from tgi_server.platforms.cpu.graphs.program import NotRecordableError
from tgi_server.platforms.cpu.graphs.recorder import record
from tgi_server.platforms.cpu.graphs.replay import Replay
from tgi_server.platforms.cpu.graphs.values import TRACE_TOKENS

logger = logging.getLogger(__name__)


def record_head(head: Head) -> Callable[[Tensor], Tensor]:
    """Returns a function whose logits are valid until its next call, or else the head's own."""
    with torch.inference_mode():
        example = torch.zeros(1, TRACE_TOKENS, head.hidden_size)
        try:
            replay = Replay(record(lambda: head.run(example), [example], [1]), head.max_rows)
        except NotRecordableError as error:
            logger.info("The model's head runs in torch, because %s.", error)
            return head.run
    return lambda hidden: replay.run({0: hidden}, hidden.shape[1])
