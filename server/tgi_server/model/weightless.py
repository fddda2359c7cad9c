"""Tools for running a model on the meta device, where tensors have shapes but no data."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_AUTOCAST_LOCK = threading.RLock()
_CONVERSIONS = (Tensor.to, Tensor.type_as)
_RANDOM_FILLS = (Tensor.normal_, nn.init.normal_, nn.init.kaiming_uniform_)


@contextlib.contextmanager
def autocast_on_meta() -> Iterator[None]:
    """Lets `torch.autocast` accept the meta device, which it treats as the CPU. Other devices are unaffected.

    Up to its early 5.x releases, transformers turns autocast off for its input's device, and torch rejects
    meta there. A TorchFunctionMode never sees those calls, so they are replaced while the block runs.
    """
    with _AUTOCAST_LOCK:  # overlapping threads could otherwise restore each other's replacement
        stock: Any = torch.autocast
        stock_is_enabled: Any = torch.is_autocast_enabled

        class MetaAutocast(stock):  # type: ignore[misc]
            def __init__(self, device_type: str, *args: Any, **kwargs: Any) -> None:
                super().__init__("cpu" if device_type == "meta" else device_type, *args, **kwargs)

        def is_enabled(*device_type: str) -> bool:
            return device_type != ("meta",) and bool(stock_is_enabled(*device_type))

        vars(torch).update(autocast=MetaAutocast, is_autocast_enabled=is_enabled)
        try:
            yield
        finally:
            vars(torch).update(autocast=stock, is_autocast_enabled=stock_is_enabled)


@contextlib.contextmanager
def skip_repeated_modules(model: nn.Module) -> Iterator[None]:
    """Reuses a module's output for later modules of the same class, parameter shapes and input shapes.

    This applies only to modules whose inputs are all activations, such as norms and MLPs. Their repeats
    reveal nothing new, and take most of a pass's time.
    """
    outputs: dict[object, Any] = {}

    def forward(module: nn.Module, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs or not all(isinstance(each, Tensor) and each.is_meta for each in args):
            return stock(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            key = type(module), tuple((each.shape, each.dtype) for each in (*args, *module.parameters()))
        if key not in outputs:
            outputs[key] = stock(*args)
        return outputs[key]

    modules = [module for module in model.modules() if "forward" not in vars(module)]
    for module in modules:
        vars(module)["forward"] = update_wrapper(partial(forward, module, module.forward), module.forward)
    try:
        yield
    finally:
        for module in modules:
            del vars(module)["forward"]


class SkipRandomFill(TorchFunctionMode):
    """Skips the random initialization of meta tensors, which takes most of the time to build a model."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _RANDOM_FILLS and (tensor := args[0] if args else kwargs["tensor"]).is_meta:
            return tensor
        return function(*args, **kwargs)


def _cpu_placeholder(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=tensor.dtype) if tensor.is_meta else tensor


class ConstantRecorder(TorchFunctionMode):
    """Records the constants that a weightless model computes from token positions and lengths.

    A constant is any value that depends on no weight, such as a mask, a position or a per-token scale.
    Constants are computed for real, on the CPU, while everything that touches a weight stays on the meta
    device. Each constant is recorded, in order, when it is combined with a weight or an activation.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.slices: list[slice] = []  # a model may also slice its positions out of an embedding

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        arguments = args, kwargs or {}
        leaves = tree_leaves(arguments)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if function in _CONVERSIONS and not args[0].is_meta:
            # A constant that is converted to another tensor's dtype must stay on the CPU.
            arguments = tree_map_only(Tensor, _cpu_placeholder, arguments)
            tensors = []
        device = torch.device("meta" if any(tensor.is_meta for tensor in tensors) else "cpu")
        arguments = tree_map_only(torch.device, lambda _: device, arguments)
        if device.type == "meta":
            self.slices += [leaf for leaf in leaves if isinstance(leaf, slice)]
            if constants := [tensor for tensor in tensors if not tensor.is_meta]:
                self.tensors += constants
                arguments = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), arguments)
        return function(*arguments[0], **arguments[1])
