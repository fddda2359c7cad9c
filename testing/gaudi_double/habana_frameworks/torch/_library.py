"""Defines the card's operators under the bridge's own names and schemas, and counts their calls."""

import torch

from habana_frameworks.torch._runtime import calls

_library = torch.library.Library("hpu", "FRAGMENT")


def define(name, schema, function, meta=None):
    """`meta` gives the result's shape, if `function` cannot run without data."""

    def counted(*args, **kwargs):
        calls.update({name, name.partition(".")[0]})
        return function(*args, **kwargs)

    _library.define(name + schema)
    _library.impl(name, counted, "CPU")
    _library.impl(name, meta or function, "Meta")
