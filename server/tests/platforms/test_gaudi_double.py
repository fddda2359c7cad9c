"""Checks that the Gaudi test double is as strict as a real card.

Otherwise tests that use it prove nothing.
"""

import enum
import importlib
import inspect
import json
import pkgutil
import re

import pytest
import torch

from gaudi import TESTING, run_on_card

FACTS = json.loads((TESTING / "gaudi_facts" / "api.json").read_text())
API = FACTS["python"]
LAZY, EAGER = {"PT_HPU_LAZY_MODE": "1"}, {"PT_HPU_LAZY_MODE": "0"}


def signature_text(function):
    return re.sub(r"self(, )?|, /", "", str(inspect.signature(function)))


def describe_double():
    """Describes everything public in the double, in the format of gaudi_facts/api.json."""
    bridge = importlib.import_module("habana_frameworks.torch")
    described = {}
    for found in pkgutil.walk_packages(bridge.__path__, f"{bridge.__name__}."):
        if found.name.rpartition(".")[2].startswith("_"):
            continue
        for name, value in vars(importlib.import_module(found.name)).items():
            ours = getattr(value, "__module__", "").startswith("habana_frameworks")
            if name.startswith("_") or not ours or not callable(value):
                continue
            if isinstance(value, enum.EnumMeta):
                spec = {"members": {member.name: member.value for member in value}}
            else:
                spec = {"signature": signature_text(getattr(value, "apply", value))}
            described[f"{found.name}.{name}"] = spec
    return described


@pytest.mark.parametrize("mode", [LAZY, EAGER], ids=["lazy", "eager"])
def test_every_signature_matches_the_real_bridge(mode):
    described = run_on_card(describe_double, variables=mode)
    # The bridge defines it here too, but api.json lists it only where it is exported.
    del described["habana_frameworks.torch.hpu.graphs.wrap_in_hpu_graph"]
    for name, spec in described.items():
        assert spec.items() <= API[name].items(), name
    assert len(described) > 12
    assert ("habana_frameworks.torch.hpu.wrap_in_hpu_graph" in described) == (mode is LAZY)


def operator_schemas():
    importlib.import_module("habana_frameworks.torch")
    names = [name for name in torch._C._dispatch_get_all_op_names() if re.match("hpu::(?!fused_)", name)]
    return {name: str(torch._C._get_schema(*name.partition(".")[::2])) for name in names}


def recorded_schema(name):
    operator = FACTS["torch_ops"][f"torch.ops.{name.replace('::', '.')}"]
    parameters = (
        f"{each['type']} {each['name']}".strip() + (f"={each['default']}" if "default" in each else "")
        for each in operator["parameters"]
    )
    return f"{name}({', '.join(parameters)}) -> {operator['returns']}"


def test_every_operator_has_the_real_bridges_schema():
    schemas = run_on_card(operator_schemas, variables=EAGER)
    # The arguments of these two are known only from their callers.
    for form in ("fp8_fused_weights_dynamic", "bias_mxfp4_fused_weights"):
        del schemas[f"hpu::mixture_of_experts.{form}"]
    assert len(schemas) == 9
    assert schemas == {name: recorded_schema(name) for name in schemas}


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.runs, self.factor, self.total = 0, torch.tensor(2.0), torch.zeros(2)

    def forward(self, values, offset=0):
        self.runs += 1
        self.total.add_(values[:2])
        return values * self.factor + offset + values[0].item()


def observe_graphs():
    from habana_frameworks.torch import hpu

    def total(metric):
        return dict(hpu.metrics.metric_global(metric).stats())["TotalNumber"]

    hpu.init()
    module, seen = hpu.wrap_in_hpu_graph(Scale()), {}
    with torch.inference_mode():
        first_input = torch.tensor([0.0, 1.0])
        first = module(first_input)
        seen["first"] = first.tolist()
        second = module(torch.tensor([10.0, 20.0]))
        seen |= {"second": second.tolist(), "same output": second is first, "runs": module.runs}
        seen |= {"first input": first_input.tolist(), "total": module.total.tolist()}
        module.factor = torch.tensor(100.0)
        seen["rebound"] = module(torch.tensor([10.0, 20.0])).tolist()
        before = total("graph_compilation"), total("cpu_fallback")
        module(torch.ones(3))
        module(torch.ones(2), 5)
        seen |= {"runs on new keys": module.runs, "new recipes": total("graph_compilation") - before[0]}
        fallbacks = total("cpu_fallback")
        torch.ones(3).histc()
        seen["fallbacks"] = total("cpu_fallback") - fallbacks
    return seen


def test_a_captured_graph_replays_without_python_into_the_first_calls_buffers():
    assert run_on_card(observe_graphs, variables=LAZY) == {
        "first": [0, 2],
        "second": [20, 40],  # the host read stays frozen at 0
        "same output": True,
        "runs": 1,
        "first input": [10, 20],
        "total": [10, 21],
        "rebound": [20, 40],
        "runs on new keys": 3,
        "new recipes": 4,  # two graphs, and the creation of their inputs
        "fallbacks": 1,
    }


def answers_with_a_tensor_outside_the_call(folder):
    from small_models import open_engine, random_prompt, run, token_ids
    from tgi_server.protocol.messages import Request
    from tgi_server.worker.model_runner import ModelRunner

    def answer(captures):
        engine = open_engine(folder, dtype="float32", block_size=16, enable_hpu_graph=captures, **settings)
        request = Request(id=0, prompt_ids=random_prompt(9, 0), max_new_tokens=8, ignore_eos=True)
        return token_ids(run(engine, request)[0])

    settings = {"execution": None, "pt_hpu_lazy_mode": True}
    answers = {"as built": answer(True)}
    forward_pass, run_model = ModelRunner._forward_pass, ModelRunner._run_model

    def rebind_and_forward(self, step, run_layers=None):
        self.upload = self._device.upload(self._format.pack(step))
        return forward_pass(self, step, run_layers)

    def run_on_the_attribute(self, upload, *bucket):
        return run_model(self, self.upload, *bucket)

    ModelRunner._forward_pass, ModelRunner._run_model = rebind_and_forward, run_on_the_attribute
    return answers | {"rebound, captured": answer(True), "rebound, not captured": answer(False)}


def test_a_per_step_tensor_rebound_outside_the_call_goes_stale(tmp_path):
    from small_models import save_model

    answers = run_on_card(answers_with_a_tensor_outside_the_call, save_model(tmp_path), variables=LAZY)
    # Without graphs the mistake is invisible, which is what makes it dangerous.
    assert answers["rebound, not captured"] == answers["as built"] != answers["rebound, captured"]


def observe_compiled_graphs():
    from habana_frameworks.torch import _compiler, _runtime, hpu

    def direct(cache, rows):
        cache.index_copy_(0, torch.arange(len(rows)), rows)

    def after_a_read(cache, rows):
        direct(cache, rows + 0 * cache[: len(rows)])

    def through_a_view(cache, rows):
        cache.view(-1).index_copy_(0, torch.arange(rows.numel()), rows.flatten())

    def by_index(cache, rows):
        cache[torch.arange(len(rows))] = rows

    def with_nan(cache, rows):
        direct(cache, torch.where(rows > 0, rows, torch.nan))

    hpu.init()
    seen, rows = {}, [torch.ones(count, 2) for count in (2, 3, 4, 4)]
    for write in (direct, after_a_read, through_a_view, by_index, with_nan):
        compiled = torch.compile(write, backend="hpu_backend", options={"force_static_compile": True})
        cache, before = torch.zeros(5, 2), _runtime.totals["graph_compilation"]
        _compiler.graphs.clear()
        for each in rows:
            compiled(cache, each)
        assert cache.sum() == 8
        recipes, graph = _runtime.totals["graph_compilation"] - before, _compiler.graphs[-1]
        seen[write.__name__] = [len(_compiler.graphs), recipes, graph.copied, graph.eager]
    return seen


@pytest.mark.release
def test_a_compiled_graph_has_a_recipe_for_each_shape_and_writes_in_place_only_by_index_copy():
    assert run_on_card(observe_compiled_graphs, variables=EAGER) == {
        "direct": [2, 3, [], []],
        "after_a_read": [2, 3, [], []],
        "through_a_view": [2, 3, [[5, 2]], []],
        "by_index": [2, 3, [[5, 2]], []],
        "with_nan": [2, 3, [], ["aten.scalar_tensor.default"]],
    }
