"""Sees every operator: counts recipes and fallbacks, and feeds a capture."""

import contextlib
import hashlib
from collections import Counter
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gaudi_operators import is_composite, objection
from habana_frameworks import autoload

calls = Counter()  # of the bridge's functions, by name
totals = Counter()  # what the bridge's metrics report
eager = Counter()  # the operators that were launched one at a time, by name
observers = []  # each is called with (operator, args, kwargs, result)
_recipes = set()
_recorded = []
_is_in_recipe = False


def is_lazy():
    return autoload().get("PT_HPU_LAZY_MODE", "0") != "0"


def signature(value):
    """What a recipe is specific to."""
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), value.dtype
    if isinstance(value, dict):
        return signature(list(value.items()))
    return tuple(map(signature, value)) if isinstance(value, (list, tuple)) else repr(value)


def launch():
    """Makes one recipe of all that was recorded since the last launch."""
    recipe = tuple(_recorded)
    _recorded.clear()
    if recipe:
        compile_recipe(recipe)


@contextlib.contextmanager
def in_recipe(is_inside):
    """Says whether the operators that follow belong to a compiled graph's recipe, or need their own."""
    global _is_in_recipe
    before, _is_in_recipe = _is_in_recipe, is_inside
    try:
        yield
    finally:
        _is_in_recipe = before


def is_in_recipe():
    return _is_in_recipe


def compile_recipe(recipe):
    """Counts a compilation, unless a cache has the recipe."""
    if recipe in _recipes:
        return
    _recipes.add(recipe)
    if folder := autoload().get("PT_HPU_RECIPE_CACHE_CONFIG", "").partition(",")[0]:
        path = Path(folder, hashlib.sha256(repr(recipe).encode()).hexdigest())
        if path.exists():
            return
        path.touch()
    totals["graph_compilation"] += 1


def _record(operator, args, kwargs):
    _recorded.append((operator.name(), signature(args), signature(kwargs)))
    if not is_lazy():
        eager[str(operator)] += not operator.is_view
        launch()


def _exchange(operator, args, kwargs):
    """A graph records it like any other operator, but only in the mode that the bridge needs for that."""

    def replay(*args, **kwargs):
        result = operator(*args, **kwargs)
        torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        return result

    assert not _recorded, "a collective must follow mark_step"
    assert not is_lazy() or autoload().get("PT_HPU_ENABLE_LAZY_COLLECTIVES") == "true"
    assert "HLS_MODULE_ID" in autoload(), "ranks must not share a card"
    result = operator(*args, **kwargs)  # this time, its caller waits
    for observer in observers:
        observer(replay, args, kwargs, result)
    return result


class Card(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if is_composite(operator):
            with self:
                return operator.decompose(*args, **kwargs)
        if operator.namespace == "tgi_ranks" and not args[0].is_meta:  # the card runs what it is made of
            with self:
                return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if operator.namespace == "c10d":
            return _exchange(operator, args, kwargs)
        if operator.namespace == "_c10d_functional":  # only a compiled graph has these
            eager[str(operator)] += 1
            return operator(*args, **kwargs)
        result = operator(*args, **kwargs)
        for observer in observers:
            observer(operator, args, kwargs, result)
        # The host's own work, such as reading a checkpoint, is not done under inference mode.
        is_hosts = operator.namespace == "profiler" or operator.name() == "aten::lift_fresh"  # from_numpy
        if torch.is_inference_mode_enabled() and not is_hosts:
            totals["cpu_fallback"] += objection(operator, args, kwargs) is not None
            if not _is_in_recipe:
                _record(operator, args, kwargs)
        return result
