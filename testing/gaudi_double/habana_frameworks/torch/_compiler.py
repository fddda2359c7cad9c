"""The backend of torch.compile. Like the bridge's, it is built on AOTAutograd, and keeps input mutations.

So its graphs are functional. It makes in place again only the writes that the bridge's passes do, and
runs eagerly the operators that the bridge leaves out of a recipe. The bridge cuts a graph into several
recipes at those operators. Here the rest of the graph counts as one.
"""

import json
import math
from collections import Counter
from typing import NamedTuple

import torch
from torch._dynamo.backends.common import aot_autograd

from gaudi import TESTING
from gaudi_operators import FACTS
from habana_frameworks.torch import _runtime

aten, collectives = torch.ops.aten, torch.ops._c10d_functional
_OPTIONS = json.loads((TESTING / "gaudi_facts" / "api.json").read_text())["hpu_backend_options"]


class Graph(NamedTuple):
    """A graph after the passes, and how often it has run on each signature of its inputs."""

    module: torch.fx.GraphModule
    eager: list[str]  # the operators that are left out of the recipe
    copied: list[tuple]  # the shape of each input that is written by a copy of its whole size
    runs: Counter


graphs = []


def hpu_backend(graph, example_inputs, options=None):
    options = options or {}
    if _runtime.is_lazy():
        raise RuntimeError("torch.compile does not work in lazy mode")
    if unknown := options.keys() - _OPTIONS:
        raise AttributeError(f"the backend has no option {unknown}")
    is_symbolic = any(isinstance(value, torch.SymInt) for value in example_inputs)
    if is_symbolic and not options.get("force_static_compile"):
        raise RuntimeError("the recipe would have a dynamic shape")
    return aot_autograd(fw_compiler=_compile, keep_inference_input_mutations=True)(graph, example_inputs)


def _compile(module, example_inputs):
    nodes = module.graph
    for node in nodes.find_nodes(op="call_function", target=aten.index_copy.default):
        _reinplace_index_copy(node)
    for node in nodes.find_nodes(op="call_function", target=collectives.all_reduce.default):
        _reinplace_all_reduce(node)
    code = nodes.python_code("self").src
    eager = [node for node in nodes.nodes if _is_eager(node)]
    copies = nodes.find_nodes(op="call_function", target=aten.copy_.default)
    copied = [tuple(map(_example_size, node.args[0].meta["val"].shape)) for node in copies]
    graphs.append(graph := Graph(module, [str(node.target) for node in eager], copied, Counter()))
    for node in eager:
        node.target = _eagerly(node.target)
    module.recompile()

    def run(inputs):
        graph.runs[signature := _runtime.signature(inputs)] += 1
        _runtime.compile_recipe((code, signature))
        with _runtime.in_recipe(True):
            return module.forward(*inputs)

    run._boxed_call = True
    return run


def _example_size(size):
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _reinplace_index_copy(node):
    """The target must be an input itself, not a view of one, and its old values may not be read later."""
    target = node.args[0]
    others = [user for user in target.users if user is not node and not _reads_before(user, node)]
    if [(user.target, user.args) for user in others] == [(aten.copy_.default, (target, node))]:
        node.target = aten.index_copy_.default
        others[0].replace_all_uses_with(node)
        node.graph.erase_node(others[0])


def _reads_before(user, write):
    """A view is read only when its users are, and a size does not depend on the values."""
    if getattr(user.target, "is_view", False):
        return all(_reads_before(each, write) for each in user.users)
    return user < write or user.target is aten.sym_size.int


def _reinplace_all_reduce(node):
    """The sum must be awaited and copied over the operand, and used in no other way."""
    [wait] = node.users
    if [(user.target, user.args[0]) for user in wait.users] == [(aten.copy.default, node.args[0])]:
        [copy] = wait.users
        node.target = collectives.all_reduce_.default
        copy.replace_all_uses_with(wait)
        node.graph.erase_node(copy)


def _is_eager(node):
    if not isinstance(node.target, torch._ops.OperatorBase):
        return False
    if node.target.namespace not in ("aten", "hpu", "prims"):
        return True
    has_nan = any(isinstance(value, float) and math.isnan(value) for value in node.args)
    return has_nan or node.target.overloadpacket.__name__ in FACTS["compile_runs_eagerly"]


def _eagerly(operator):
    def run_eagerly(*args, **kwargs):
        with _runtime.in_recipe(False):
            return operator(*args, **kwargs)

    return run_eagerly
