"""Running a model on tensors that have a shape and no data."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch


@contextlib.contextmanager
def autocast_on_meta() -> Iterator[None]:
    """transformers 4 switches autocast off on its input's device, and torch has no autocast for meta."""
    stock = torch.autocast

    def autocast(device_type: str, *args: Any, **kwargs: Any) -> Any:
        return stock("cpu" if device_type == "meta" else device_type, *args, **kwargs)

    with mock.patch.object(torch, "autocast", autocast):
        yield
