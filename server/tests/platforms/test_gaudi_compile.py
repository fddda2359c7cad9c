"""What torch.compile makes of a step on the Gaudi stand-in, whose backend sees functionalized graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from families import BY_NAME
from gaudi import run_on_card
from quantized_models import mxfp4_model, quantize
from references import Reference
from small_models import greedy, open_engine, run, save_family, save_model, token_ids
from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout
from tgi_server.executor.create_engine import create_engine
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.layers.tensor_parallel import RowParallel
from tgi_server.platforms import dynamo
from tgi_server.protocol.messages import Sampling
from tgi_server.worker.worker import Worker

NOT_LAZY = {"PT_HPU_LAZY_MODE": "0"}
LAYERS = 4
SIZES = {"num_hidden_layers": LAYERS, "max_position_embeddings": 1024}
SETTINGS = {
    "device": "hpu",
    "dtype": "float32",
    "warmup": "full",
    "block_size": 16,
    "max_total_tokens": 1024,
    "max_batch_prefill_tokens": 256,
    "max_batch_total_tokens": 4096,
    "max_batch_size": 8,
}
# How many different layers each has: DeepSeek's first is dense, and every other one of Gemma's has a window.
KINDS_OF_LAYER = {"Llama 3": 1, "Qwen 3 MoE": 1, "DeepSeek 3": 2, "Gemma 2": 2}
KINDS_OF_LAYER |= {"Granite SWA": 2, "Llama 4": 2, "Gemma 4 E": 4}


def warm(engine):
    while not engine.warmup.done:
        engine.warmup.warm_next()
    return engine


def requests():
    """Returns a batch that shrinks from full to one row. The last request uses the whole sampler."""
    drawn = Sampling(temperature=0.8, top_k=20, top_p=0.9, frequency_penalty=1.0, seed=1)
    lengths = [1, 15, 16, 17, 41, 300, 5]
    plain = [greedy(number, length, 3 + 2 * number) for number, length in enumerate(lengths)]
    return [*plain, greedy(len(plain), 9, 6, sampling=drawn, top_n_tokens=2, score_prompt=True)]


def serve_compiled(folder, cache):
    from habana_frameworks.torch import _compiler, _runtime

    config = Config.from_settings(model_id=folder, execution="compile", compile_cache=cache, **SETTINGS)
    engine = warm(create_engine(create_engine_config(config)))
    caches = {
        tuple(each.shape)
        for pair in engine.executor.worker.runner.state.caches.values()
        for each in pair.tensors()
    }
    layer_graphs = [graph for graph in _compiler.graphs if is_layer(graph.module.graph)]
    found = {
        "buckets": len(engine.plan.buckets.prefill + engine.plan.buckets.decode),
        "traces": dynamo.compilations(),
        "recipes": sum(len(graph.runs) for graph in _compiler.graphs),
        "layer traces": len(layer_graphs),
        "layer recipes": sum(len(graph.runs) for graph in layer_graphs),
        "layer calls": sum(graph.runs.total() for graph in layer_graphs),
        "eager in layers": sorted({name for graph in layer_graphs for name in graph.eager}),
        "copied caches": [shape for graph in _compiler.graphs for shape in graph.copied if shape in caches],
    }
    _runtime.eager.clear()
    found["tokens"] = list(map(token_ids, run(engine, *requests())))
    found |= {
        "eager while serving": sorted(+_runtime.eager),
        "compilations": engine.status().serving_compilations,
        "fallbacks": engine.status().cpu_fallbacks,
    }
    eager = open_engine(folder, execution="eager", compile_cache=cache, **SETTINGS | {"warmup": "off"})
    return found | {"eager tokens": list(map(token_ids, run(eager, *requests())))}


def is_layer(graph):
    """Only a decoder layer both multiplies matrices and writes to a tensor, and embeds no token."""
    targets, aten = {node.target for node in graph.nodes}, torch.ops.aten
    writes = bool(targets & {aten.index_copy_.default, aten.copy_.default})
    return writes and aten.mm.default in targets and aten.embedding.default not in targets


@pytest.fixture(scope="module", params=KINDS_OF_LAYER)
def compiled(request, tmp_path_factory):
    family, root = BY_NAME[request.param], tmp_path_factory.mktemp("compiled")
    lists = family.config.keys() & {"layer_types", "no_rope_layers"}
    by_layer = {key: (family.config[key] * LAYERS)[:LAYERS] for key in lists}
    folder = save_family(root / "model", family, **SIZES | by_layer)
    found = run_on_card(serve_compiled, folder, str(root / "cache"), variables=NOT_LAZY)
    return found | {"kinds": KINDS_OF_LAYER[request.param]}


@pytest.mark.release
class TestFamilies:
    def test_the_tokens_are_eagers(self, compiled):
        assert compiled["tokens"] == compiled["eager tokens"]
        assert compiled["fallbacks"] == 0

    def test_identical_layers_share_one_recipe(self, compiled):
        assert compiled["layer calls"] == LAYERS * compiled["buckets"]
        assert compiled["layer recipes"] <= compiled["kinds"] * compiled["buckets"]

    def test_buckets_share_traces_and_nothing_compiles_after_warmup(self, compiled):
        assert compiled["layer traces"] <= compiled["layer recipes"] / 3
        assert compiled["traces"] <= compiled["recipes"] / 2
        assert compiled["compilations"] == 0

    def test_no_cache_is_copied(self, compiled):
        assert compiled["copied caches"] == []

    def test_no_operator_of_a_layer_runs_outside_its_recipe(self, compiled):
        """One with a NaN scalar would, and so would an index by a tensor, or a clone between two regions."""
        assert compiled["eager in layers"] == []
        assert set(compiled["eager while serving"]) <= {"aten.full.default"}  # each step's one NaN


def run_rank(folder, root, execution, rank, settings):
    """Runs one of two tensor-parallel ranks. Each has an engine of its own, and they take the same steps."""
    config = Config.from_settings(
        model_id=folder,
        execution=execution,
        num_shard=2,
        compile_cache=f"{root}/cache",
        **SETTINGS | settings,
    )
    rank_info = ParallelLayout.of(config).rank_infos(0)[rank]
    engine_config = create_engine_config(config, rank_info=rank_info)
    engine_config.device.collectives.join(torch.distributed.FileStore(f"{root}/store", 2), rank_info)
    from habana_frameworks.torch import _compiler, _runtime

    engine = warm(create_engine(engine_config, Worker(engine_config, rank_info)))
    found = {
        "tokens": token_ids(run(engine, greedy(0, 41, 8))[0]),
        "compilations": engine.status().serving_compilations,
        "own recipes": _runtime.totals["graph_compilation"] / len(_runtime._recipes),
        "eager in graphs": sorted({name for graph in _compiler.graphs for name in graph.eager}),
    }
    partial = torch.full((2,), rank + 1.0)
    found["sum"] = [RowParallel(torch.nn.Identity())(partial).tolist(), partial.tolist()]
    # Sigmoid's backward pass reads its output, and the addition hands one gradient to both of its operands.
    inputs = torch.zeros(2, requires_grad=True)
    output = inputs * 1 + RowParallel(torch.nn.Sigmoid())(inputs)
    output.backward(torch.ones(2))
    return found | {"trained": [output.tolist(), inputs.grad.tolist()]}


def run_two_ranks(folder, tmp_path, execution, reference=None, **settings):
    (recipes := tmp_path / "recipes").mkdir()
    variables = {
        "PT_HPU_LAZY_MODE": f"{execution == 'graphs':d}",
        "PT_HPU_ENABLE_LAZY_COLLECTIVES": "true",
        "PT_HPU_RECIPE_CACHE_CONFIG": f"{recipes},false,8192",
        "GLOO_SOCKET_IFNAME": "lo",
    }

    def start(rank):
        own = variables | {"HLS_MODULE_ID": str(rank)}
        return run_on_card(run_rank, folder, str(tmp_path), execution, rank, settings, variables=own, count=2)

    with ThreadPoolExecutor(2) as pool:
        ranks, stock = list(pool.map(start, range(2))), Reference(reference or folder)
    for found in ranks:
        assert found["tokens"] == stock.greedy_choices(greedy(0, 41).prompt_ids, found["tokens"])
        assert found["compilations"] == 0
    return ranks


@pytest.mark.release
@pytest.mark.parametrize("execution", ["compile", "graphs"])
@pytest.mark.parametrize("name", ["Qwen 3 MoE", "Nemotron-H", "Bloom"])
def test_two_ranks_split_experts_mixers_and_slopes(tmp_path, name, execution):
    sizes = {"max_position_embeddings": 1024} | ({"n_groups": 1} if name == "Nemotron-H" else {})
    folder = save_family(tmp_path / "model", BY_NAME[name], **sizes)
    run_two_ranks(folder, tmp_path, execution, enable_expert_parallel=name != "Bloom")


@pytest.mark.release
@pytest.mark.parametrize("name", ["gptq 4", "awq experts", "mxfp4"])
def test_two_ranks_split_packed_weights(tmp_path, name):
    sizes = {"max_position_embeddings": 1024}
    if name == "mxfp4":
        stored, dequantized = mxfp4_model(tmp_path, **sizes)
    elif name == "awq experts":
        stored, dequantized = quantize(tmp_path, "awq", "Qwen 3 MoE", moe_intermediate_size=96, **sizes)
    else:
        stored, dequantized = quantize(tmp_path, name, **sizes)
    run_two_ranks(stored, tmp_path, "graphs", dequantized)


@pytest.mark.release
@pytest.mark.parametrize("execution", ["compile", "graphs", "eager"])
def test_two_ranks_sum_in_place(tmp_path, execution):
    ranks = run_two_ranks(save_model(tmp_path / "model", max_position_embeddings=1024), tmp_path, execution)
    for found in ranks:
        assert found["sum"] == [[3, 3], [3, 3]]
        assert found["trained"] == [[1, 1], [1.5, 1.5]]
        if execution == "compile":
            collectives = ["_c10d_functional.all_reduce_.default", "_c10d_functional.wait_tensor.default"]
            assert [name for name in found["eager in graphs"] if "c10d" in name] == collectives
    # What a rank compiled alone, with its collectives disabled, is what the other then needs.
    assert sum(found["own recipes"] for found in ranks) < 1.5


def test_a_shape_stays_on_the_trace_that_it_was_warmed_on():
    ran = []

    def backend(graph, example_inputs):
        return lambda *inputs: ran.append(graph) or graph(*inputs)

    dynamo.configure()
    region = torch.compile(lambda values: values + 1, backend=backend)
    for size in (4, 8, 16, 4):
        region(torch.zeros(size))
    static, symbolic, shared, again = ran
    assert static is again is not symbolic is shared
