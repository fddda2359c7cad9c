"""Judges a traced operator by the list that Intel's bridge registers. A pass is necessary, not sufficient."""

import functools
import json
from pathlib import Path

import torch

FACTS = json.loads((Path(__file__).with_name("gaudi_facts") / "aten-ops.json").read_text())
_REGISTERED = frozenset(FACTS["ops"])
# torch builds these from empty, fill_, copy_, cat and views on every backend.
_GENERIC = {"_to_copy", "detach", "detach_", "lift_fresh", "zeros", "ones", "full", "stack", "index_put_"}
# Functionalization makes these of writes, and the bridge's compile backend accepts them by name.
_GENERIC |= {"copy", "slice_scatter", "select_scatter", "as_strided_scatter", "index_put"}


@functools.cache
def is_composite(operator):
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")


def objection(operator, args, kwargs):
    """Why the card could not run this call inside a static step, or None."""
    if operator.namespace in ("hpu", "profiler"):
        return None
    if (problem := _objection_by_name(operator)) is not None:
        return problem
    name = operator.overloadpacket.__name__.rstrip("_")
    if name == "index_reduce" and (args[1], args[4], kwargs.get("include_self", True)) != (0, "amax", True):
        return "index_reduce runs on the card only as amax on dimension 0, with include_self"
    if name == "index_select" and args[0].dim() > 5:
        return "index_select runs on the card up to five dimensions"
    if name == "where" and args[0].dtype != torch.bool:
        return "where needs a boolean condition"
    if name == "sort" and kwargs.get("stable"):
        return "a stable sort goes to the host"
    if name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1]):
        return "a boolean index has a data-dependent shape"
    if name in ("sort", "topk", "scatter_add") and not args[0].is_floating_point():
        return f"{name} takes no integers"
    if name == "gather" and args[0].dtype == torch.int64:
        return "gather fails to compile on int64 data"
    return None


@functools.cache
def _objection_by_name(operator):
    name, base = str(operator), f"{operator.namespace}.{operator.overloadpacket.__name__}"
    if {name, base} & set(FACTS["data_dependent_shape"]):
        return f"{name} reads on the host, or has a data-dependent shape"
    short = operator.overloadpacket.__name__
    if short in _GENERIC or short.endswith("_like") or short.startswith("new_"):
        return None
    # Functional and in-place forms reach a structured kernel through its `out` form.
    functional, overload = base.rstrip("_"), operator._overloadname
    siblings = {name, f"{functional}.out", f"{functional}.{overload}_out", *_FORWARDED.get(name, ())}
    return None if siblings & _REGISTERED else f"{name} is not registered for the card"


# torch's own kernels for these only call the operator named.
_FORWARDED = {
    "aten.sort.default": ["aten.sort.stable"],
    "aten.arange.default": ["aten.arange.start_out"],
}
