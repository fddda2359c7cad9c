import ctypes
import json
import platform
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from tgi_server.config.config import Config
from tgi_server.config.paths import compile_cache
from tgi_server.layers.attention.cache_codecs import CacheCodec, ScaledCodec
from tgi_server.layers.quantization.dequantizing import DequantizingLinear
from tgi_server.layers.quantization.rounding import random_codes, round_to_int4
from tgi_server.planner.specs import WeightFormat
from tgi_server.platforms.cpu import host, native, native_build, pages, tiles
from tgi_server.platforms.cpu.attention import NativeAttention
from tgi_server.platforms.cpu.linear import Int8Linear, NativeLinear, grouped_linear
from tgi_server.platforms.cpu.quantized import GroupQuantizedLinear, InputForm, Int8VnniLinear

ON_X86 = platform.machine() == "x86_64"
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


EMULATED = [pytest.param(name, marks=pytest.mark.release) for name in ("AVX512", "VNNI")]


@pytest.fixture(scope="module", params=["-march=native", *["-march=x86-64", *EMULATED] * ON_X86])
def kernels(request, three_threads, tmp_path_factory):
    """Loads this processor's build, the portable one for processors without AVX2, and emulated ones."""
    if request.param.startswith("-march"):
        library = native_build.build(compile_cache(Config.from_settings(model_id="m")), request.param)
    else:
        if not torch.cpu.get_capabilities()["avx2"]:
            pytest.skip("the emulation needs AVX2")
        library = tmp_path_factory.mktemp("emulated") / "kernels.so"
        header = Path(__file__).with_name("emulated_instructions.h")
        flags = ["-march=haswell", f"-include{header}", f"-DEMULATE_{request.param}"]
        native_build.compile_library([native_build.find_compiler(), *flags], library)
    native.load(library)
    return ctypes.CDLL(str(library))


@pytest.mark.usefixtures("kernels")
@settings(max_examples=60)
@given(st.integers(1, 210), st.integers(1, 150), st.integers(1, 200), dtypes, st.booleans())
def test_linear_equals_torch_and_is_batch_invariant(rows, inputs, outputs, dtype, with_bias):
    torch.manual_seed(rows)
    weight, values = torch.randn(outputs, inputs).to(dtype), torch.randn(rows, inputs)
    bias = torch.randn(outputs) if with_bias else None
    layer = NativeLinear(weight, bias)
    product = layer(values)
    torch.testing.assert_close(product, functional.linear(values, weight.float(), bias), rtol=1e-4, atol=1e-4)
    assert torch.equal(layer(values[-1:]), product[-1:])
    assert torch.equal(layer.unpack().float(), weight.float())


@pytest.mark.usefixtures("kernels")
@settings(max_examples=60)
@given(st.integers(1, 210), st.integers(1, 150), st.integers(1, 200), st.booleans())
def test_int8_equals_torch_on_the_dequantized_weight_and_is_batch_invariant(rows, inputs, outputs, with_bias):
    torch.manual_seed(rows)
    weight, values = torch.randn(outputs, inputs).bfloat16(), torch.randn(rows, inputs)
    bias = torch.randn(outputs) if with_bias else None
    layer = Int8Linear(weight, bias)
    assert ((layer.unpack() - weight).abs() <= weight.abs().amax(1, keepdim=True).float() / 253).all()
    product = layer(values)
    torch.testing.assert_close(product, functional.linear(values, layer.unpack(), bias), rtol=0, atol=5e-3)
    assert torch.equal(layer(values[-1:]), product[-1:])


@pytest.mark.usefixtures("kernels")
@settings(max_examples=60)
@given(st.integers(1, 210), st.integers(1, 150), st.integers(1, 600), st.booleans())
def test_the_fastest_bfloat16_product_equals_torch_on_the_inputs_it_takes(rows, inputs, outputs, with_bias):
    torch.manual_seed(rows)
    weight, values = torch.randn(outputs, inputs + 1).bfloat16()[:, 1:], torch.randn(rows, inputs)
    bias = torch.randn(outputs) if with_bias else None
    values[1::7, 0], values[2::7, -1] = torch.nan, torch.inf
    layer, taken = fastest_linear(weight, bias), values.bfloat16() if native.has_fast_bfloat16() else values
    product, expected = layer(values), functional.linear(taken.float(), weight.float(), bias)
    torch.testing.assert_close(product, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert torch.equal(layer(values[:1]), product[:1])
    assert torch.equal(layer.unpack().float(), weight.float())
    gradient = torch.randn(rows, outputs)
    torch.testing.assert_close(layer.backward_input(gradient), gradient @ weight.float(), rtol=0, atol=1e-3)


@pytest.mark.usefixtures("kernels")
@settings(max_examples=60)
@given(st.integers(1, 210), st.integers(1, 150), st.integers(1, 200), st.booleans())
def test_the_fastest_int8_has_the_same_weights_and_errs_only_by_its_inputs(rows, inputs, outputs, with_bias):
    torch.manual_seed(rows)
    weight, values = torch.randn(outputs, inputs).bfloat16(), torch.randn(rows, inputs)
    bias = torch.randn(outputs) if with_bias else None
    layer = fastest_int8_linear(weight, bias)
    assert torch.equal(layer.unpack(), Int8Linear(weight, bias).unpack())
    # Inputs round to int8 without any error if those of each group have one magnitude.
    magnitudes = torch.rand(rows, 5).repeat_interleave(32, 1)[:, :inputs]
    for each, error in (values.round().sign() * magnitudes, 1e-4), (values, 0.04):
        product, plain = layer(each), layer.unpack()
        tolerance = error * plain.norm(dim=1).max().item()
        torch.testing.assert_close(product, functional.linear(each, plain, bias), rtol=1e-5, atol=tolerance)
        assert torch.equal(layer(each[-1:]), product[-1:])


def quantized_weight(element, shape, group_size, is_reordered):
    """Every code occurs, but for FP8's NaN."""
    weight = random_codes(WeightFormat(element=element, group_size=group_size), shape, None, "cpu")
    codes = torch.randint(2 ** int(element[-1]), shape).byte()
    scales = weight.scales * (torch.randint_like(weight.scales, 3).exp2())
    if element != "fp4":
        scales = (scales * (0.5 + torch.rand_like(scales))).half().float()
    return weight._replace(
        codes=torch.where(codes & 127 == 127, 0, codes) if element == "fp8" else codes,
        scales=scales,
        zeros=None if weight.zeros is None else torch.randint_like(weight.zeros, int(codes.max()) + 1),
        groups=weight.groups[torch.randperm(shape[1])] if is_reordered else weight.groups,
    )


elements = st.sampled_from(["int4", "int8", "fp4", "fp8"])


@pytest.mark.usefixtures("kernels")
@settings(max_examples=150)
@given(
    element=elements,
    rows=st.integers(1, 110),
    shape=st.tuples(st.integers(1, 200), st.integers(1, 600)),
    group_size=st.sampled_from([0, 5, 32, 128]),
    is_reordered=st.booleans(),
    in_float32=st.booleans(),
    with_bias=st.booleans(),
)
def test_quantized_groups_equal_torch_and_are_batch_invariant(
    element, rows, shape, group_size, is_reordered, in_float32, with_bias
):
    torch.manual_seed(rows)
    weight, values = quantized_weight(element, shape, group_size, is_reordered), torch.randn(rows, shape[1])
    bias, plain = torch.randn(shape[0]) if with_bias else None, weight.dequantize()
    layer = GroupQuantizedLinear(weight, bias, InputForm.FLOAT32 if in_float32 else InputForm.INT16)
    product = layer(values)
    tolerance = (1e-5 if in_float32 else 2e-4) * plain.norm(dim=1).max().item() + 1e-6
    torch.testing.assert_close(product, functional.linear(values, plain, bias), rtol=1e-5, atol=tolerance)
    assert torch.equal(layer(values[-1:]), product[-1:])
    assert torch.equal(layer.unpack(), plain)
    for casts_fp8 in (False, True):
        assert torch.equal(DequantizingLinear(weight, bias, torch.float32, "cpu", casts_fp8).unpack(), plain)


@pytest.mark.usefixtures("kernels")
@settings(max_examples=40)
@given(
    rows=st.integers(1, 110),
    shape=st.tuples(st.integers(1, 200), st.integers(1, 600)),
    group_size=st.sampled_from([0, 5, 32, 128]),
    is_reordered=st.booleans(),
)
def test_int4_with_int8_inputs_errs_only_by_their_rounding(rows, shape, group_size, is_reordered):
    torch.manual_seed(rows)
    weight, bias = quantized_weight("int4", shape, group_size, is_reordered), torch.randn(shape[0])
    layer, plain = GroupQuantizedLinear(weight, bias, InputForm.INT8), weight.dequantize()
    values = torch.randn(rows, shape[1])
    # Inputs of one magnitude round without any error.
    for inputs, error in (values.round().sign() * 3.7, 1e-4), (values, 0.04):
        product, tolerance = layer(inputs), error * plain.norm(dim=1).max().item() + 1e-6
        torch.testing.assert_close(product, functional.linear(inputs, plain, bias), rtol=1e-5, atol=tolerance)
        assert torch.equal(layer(inputs[-1:]), product[-1:])
    assert torch.equal(layer.unpack(), plain)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("element", "form", "code", "value"),
    [("int4", "INT16", 15, 15), ("int4", "INT8", 15, 15), ("int8", "INT16", 0, -255), ("fp4", "INT16", 7, 6)],
)
def test_a_long_group_cannot_overflow_and_keeps_a_nan_in_its_row(element, form, code, value):
    weight = quantized_weight(element, (1, 30_000), 0, False)
    zeros = None if element == "fp4" else torch.full_like(weight.zeros, code - value)
    weight = weight._replace(codes=torch.full_like(weight.codes, code), scales=torch.ones(1, 1), zeros=zeros)
    values = torch.tensor([1e30, 0, 1, 1])[:, None].repeat(1, 30_000)
    values[2, 5], values[3, 5] = torch.nan, torch.inf
    large, zero, *non_finite = GroupQuantizedLinear(weight, None, InputForm[form])(values)
    assert (large.item(), zero.item()) == pytest.approx((3e34 * value, 0), rel=1e-4)
    assert not any(row.isfinite() for row in non_finite)


def test_rounding_to_int4_errs_less_than_the_plain_range_and_keeps_zeros():
    torch.manual_seed(0)
    weight = torch.randn(40, 100) * torch.logspace(-8, 3, 40)[:, None]
    weight[3], weight[4] = 0, weight[4].abs()
    rounded = round_to_int4(weight, 32)
    errors = (rounded.dequantize() - weight).norm(dim=1) / weight.norm(dim=1).clamp(min=1e-30)
    assert (rounded.codes.max(), errors[3]) == (15, 0)
    assert errors.mean() < 0.075  # a group's plain range gives 0.08


def fastest_linear(weight, bias):
    return NativeLinear(weight, bias, rounds_inputs=native.has_fast_bfloat16())


def fastest_int8_linear(weight, bias):
    return (Int8VnniLinear if native.has_vnni() else Int8Linear)(weight, bias)


def int4_linear(weight, bias):
    """Reorders the inputs, and each layer's in its own way."""
    rounded = round_to_int4(weight, 32)
    return GroupQuantizedLinear(rounded.select_inputs(torch.randperm(weight.shape[1])), bias, InputForm.INT8)


@pytest.mark.usefixtures("kernels")
@settings(max_examples=60)
@given(
    tokens=st.integers(1, 120),
    experts=st.integers(1, 9),
    top_k=st.integers(1, 4),
    size=st.tuples(st.integers(1, 200), st.integers(1, 150)),
    dtype=dtypes,
    pack=st.sampled_from([NativeLinear, fastest_linear, Int8Linear, fastest_int8_linear, int4_linear]),
    with_bias=st.booleans(),
    shares_input=st.booleans(),
)
def test_a_grouped_product_gives_each_row_the_bits_of_its_expert_alone(
    tokens, experts, top_k, size, dtype, pack, with_bias, shares_input
):
    torch.manual_seed(tokens)
    layers = [
        pack(torch.randn(size).to(dtype), torch.randn(size[0]) if with_bias else None) for _ in range(experts)
    ]
    inputs = torch.randn(tokens, 1 if shares_input else top_k, size[1])
    inputs[1::7] = torch.nan
    expert_ids = torch.randint(-1, experts + 1, (tokens, top_k))  # the first and the last name no expert
    expected = torch.zeros(tokens, top_k, size[0])
    for index, layer in enumerate(layers):
        expected = torch.where(expert_ids[..., None] == index, layer(inputs), expected)
    product = grouped_linear(layers, inputs[:, 0] if shares_input else inputs, expert_ids)
    torch.testing.assert_close(product, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("kernels")
def test_a_grouped_product_declines_gradients_and_layers_that_differ():
    weight, inputs, expert_ids = torch.ones(3, 4), torch.ones(2, 4), torch.zeros(2, 1, dtype=torch.long)
    layer = NativeLinear(weight, None)
    for other in (torch.nn.Linear(4, 3), Int8Linear(weight, None), NativeLinear(weight, torch.ones(3))):
        assert grouped_linear([layer, other], inputs, expert_ids) is None
    with pytest.raises(TypeError, match="do not match"):
        grouped_linear([layer], inputs[:1], expert_ids)
    assert grouped_linear([layer], inputs.requires_grad_(), expert_ids) is None


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("pack", [Int8Linear, fastest_int8_linear])
def test_int8_cannot_overflow_and_keeps_a_nan_in_its_row(pack):
    values = torch.tensor([1e30, 0, 1, 1])[:, None].repeat(1, 30_000)
    values[2, 5], values[3, 5] = torch.nan, torch.inf
    large, zero, *non_finite = pack(torch.ones(1, 30_000), None)(values)
    assert large.item() == pytest.approx(3e34, rel=2e-3)
    assert zero.item() == pytest.approx(0)
    assert not any(row.isfinite() for row in non_finite)


@pytest.mark.usefixtures("kernels")
@settings(max_examples=60)
@given(
    length=st.integers(1, 100),
    cut=st.integers(0, 100),
    heads=st.sampled_from([(1, 1), (4, 2), (9, 3), (8, 1)]),
    head_dim=st.sampled_from([16, 64, 80]),
    block_size=st.sampled_from([16, 48]),
    window=st.sampled_from([0, 1, 20]),
    dtype=dtypes | st.sampled_from([torch.int8, torch.float8_e4m3fn, torch.float8_e5m2]),
)
def test_attention_equals_torch_however_it_is_chunked(
    length, cut, heads, head_dim, block_size, window, dtype
):
    torch.manual_seed(length)
    query = 3 * torch.randn(length, heads[0], head_dim)
    key, value = torch.randn(2, length, heads[1], head_dim)
    block_table, positions = torch.randperm(8).int(), torch.arange(length).int()

    def attend(*chunks):
        # Stale data from a block's previous request must not affect the result.
        cache = torch.full(
            (2, 8, heads[1], block_size, head_dim), torch.nan, dtype=dtype if dtype.itemsize > 1 else None
        )
        if dtype.itemsize == 1:
            cache = torch.full((*cache.shape[:-1], head_dim + 2), -1, dtype=torch.int8)
        outputs, fp8_code = [], native.DTYPE_CODES[dtype] * str(dtype).startswith("torch.float8")
        for chunk in chunks:
            metadata = (
                block_table,
                torch.zeros_like(positions[chunk]),
                positions[chunk].repeat_interleave(2),
            )
            outputs.append(
                torch.ops.tgi_cpu.attention(
                    query[chunk], key[chunk], value[chunk], *cache, *metadata, 0.2, window, 0, False, fp8_code
                )
            )
        return torch.cat(outputs)

    distance = positions[:, None] - positions
    visible = (distance >= 0) & (distance < (window or length))
    codec = ScaledCodec(dtype) if dtype.itemsize == 1 else CacheCodec()
    stored = [codec.decode(codec.encode(codec.cast(each, dtype)), torch.float32) for each in (key, value)]
    unpaged = [tensor.transpose(0, 1) for tensor in (query, *stored)]
    expected = functional.scaled_dot_product_attention(
        *unpaged, visible, scale=0.2, enable_gqa=True
    ).transpose(0, 1)
    whole = attend(slice(None))
    torch.testing.assert_close(whole, expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(attend(slice(0, cut), slice(cut, cut + 1), slice(cut + 1, None)), whole)


def attend_in_tables(heads, cache, block_table, table_starts, positions):
    metadata = (torch.as_tensor(each).int() for each in (block_table, table_starts))
    both = torch.as_tensor(positions).int().repeat_interleave(2)
    return torch.ops.tgi_cpu.attention(*heads, *cache, *metadata, both, 0.2, 0)


@pytest.mark.usefixtures("kernels")
def test_tokens_with_tables_of_their_own_share_a_tile_only_within_one_request():
    torch.manual_seed(0)
    heads, cache = torch.randn(3, 6, 2, 32), torch.randn(2, 6, 2, 16, 32)
    # A request's tokens cross into a new block. Two other requests follow at the next positions.
    tables, positions = [[3, 1], [3, 1], [3, 1, 4], [3, 1, 4], [3, 0, 2], [0, 3, 5]], range(30, 36)
    starts = [sum(map(len, tables[:token])) for token in range(6)]
    block_table = [block for table in tables for block in table]
    together = attend_in_tables(heads, cache.clone(), block_table, starts, positions)
    for token, position in enumerate(positions):
        alone = attend_in_tables(heads[:, token, None], cache, tables[token], [0], [position])
        assert torch.equal(alone[0], together[token])


def test_every_tile_gives_the_same_bits(kernels):
    torch.manual_seed(0)
    weight, values, heads = torch.randn(100, 75), torch.randn(70, 75), torch.randn(3, 70, 2, 80)
    layers = [NativeLinear(weight, None), NativeLinear(weight.bfloat16(), None), Int8Linear(weight, None)]
    layers += [fastest_linear(weight.bfloat16(), None), fastest_int8_linear(weight, None)]
    layers += [GroupQuantizedLinear(round_to_int4(weight, 32), None, form) for form in InputForm]
    layers += [GroupQuantizedLinear(quantized_weight(n, (100, 75), 32, False), None) for n in ("int8", "fp8")]
    results = []
    for limit in reversed(tiles.candidates(kernels)):
        tiles.use(kernels, dict.fromkeys(tiles.KERNELS, limit))
        cache = torch.full((2, 5, 2, 16, 80), torch.nan, dtype=torch.bfloat16)
        attended = attend_in_tables(heads, cache, range(5), [0] * 70, range(70))
        results.append(torch.cat([*(layer(values) for layer in layers), attended.flatten(1)], 1))
    assert len(results) > 1
    assert all(torch.equal(result, results[0]) for result in results)


def test_the_trial_of_tiles_runs_once_unless_its_outcome_is_damaged(kernels, tmp_path, caplog):
    path, candidates = tmp_path / "kernels.tiles", tiles.candidates(kernels)
    for damaged in ('{"float": 6', json.dumps(dict.fromkeys(tiles.KERNELS, 99))):
        path.write_text(damaged)
        tiles.settle(kernels, path)
        assert all(json.loads(path.read_text())[kernel] in candidates for kernel in tiles.KERNELS)
    path.write_text(stored := json.dumps(dict.fromkeys(tiles.KERNELS, candidates[-1])))
    with caplog.at_level("DEBUG", tiles.logger.name):
        tiles.settle(kernels, path)
    assert path.read_text() == stored
    assert f"attention {candidates[-1]}" in caplog.messages[-1]


@pytest.mark.release
@pytest.mark.skipif(not ON_X86, reason="needs a compiler for x86")
def test_each_instruction_set_has_its_own_library_and_a_damaged_one_is_rebuilt(tmp_path):
    library = native_build.build(tmp_path, "-march=skylake-avx512")
    size = library.stat().st_size
    library.write_bytes(library.read_bytes()[:100])
    assert native_build.build(tmp_path, "-march=skylake-avx512").stat().st_size == size
    assert native_build.build(tmp_path, "-march=haswell") != library


@pytest.mark.usefixtures("kernels")
def test_a_packed_weight_is_unpacked_only_for_its_values(monkeypatch):
    weight, values = torch.randn(5, 8).bfloat16(), torch.randn(2, 8)
    layer = NativeLinear(weight, None)
    assert torch.equal(layer.weight.T, weight.float().T)
    torch.testing.assert_close(functional.linear(values, weight=layer.weight), layer(values))
    monkeypatch.delattr(NativeLinear, "unpack")
    read_dtype = torch.compile(lambda rows: rows.to(layer.weight.dtype), backend="eager", fullgraph=True)
    assert read_dtype(weight).dtype == layer.weight.dtype == torch.float32


def test_cgroup_limits_bound_the_free_memory_and_the_cores(tmp_path):
    files = {"memory.max": "1000", "memory.current": "600", "memory.stat": "anon 5\ninactive_file 50\n"}
    for name, text in (files | {"cpu.max": "250000 100000\n"}).items():
        (tmp_path / name).write_text(text)
    assert host.free_memory(tmp_path) == 450
    assert host.core_quota(tmp_path) == 2
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert host.free_memory(tmp_path) > 2**20
    assert host.core_quota(tmp_path) is None


def test_a_large_buffer_is_populated_later_and_keeps_its_content(monkeypatch):
    monkeypatch.setattr(pages, "_DELAY_SECONDS", 0.3)
    process, threads = psutil.Process(), set(threading.enumerate())
    buffer = pages.zeros((64, 2**20), torch.float16)
    buffer[7, 5], before = 3, process.memory_info().rss
    for timer in set(threading.enumerate()) - threads:
        timer.join()
    assert process.memory_info().rss - before > 0.9 * buffer.nbytes
    assert buffer[7, 5] == 3
    assert buffer.count_nonzero() == 1


def test_populating_pauses_while_another_thread_computes(monkeypatch):
    work, events = iter([0, 0, 0, 1, 1, 2, 2, 2, 2, 2]), []
    monkeypatch.setattr(pages, "_clocks", lambda: (0, next(work)))
    monkeypatch.setattr(pages, "time", SimpleNamespace(sleep=lambda _: events.append("pause")))
    monkeypatch.setattr(pages, "_populate_chunk", lambda _, offset: not events.append(offset))
    monkeypatch.setattr(pages, "_populate_lock", threading.Lock())
    monkeypatch.setattr(pages, "_CHUNK_BYTES", 10)
    pages._populate(lambda: None, 25)
    assert events == [0, 10, "pause", "pause", 20]


@pytest.mark.usefixtures("kernels")
@settings(max_examples=30)
@given(
    length=st.integers(1, 100),
    cut=st.integers(0, 100),
    heads=st.sampled_from([1, 5, 16]),
    chunk=st.sampled_from([0, 7, 32]),
    dtype=dtypes,
)
def test_latent_attention_with_sinks_and_chunks_equals_its_expanded_form(length, cut, heads, chunk, dtype):
    torch.manual_seed(length)
    rank, rope, key_dim, value_dim = 48, 16, 24, 32
    query, latent = torch.randn(length, heads, key_dim + rope), torch.randn(length, 1, rank + rope)
    weights = [(0.2 * torch.randn(heads, size, rank)).to(dtype).float() for size in (key_dim, value_dim)]
    device = SimpleNamespace(dtype=(name := str(dtype).removeprefix("torch.")), cache_dtype=name)
    packed, sinks = NativeAttention(None, device).up_projection(*weights), 2 * torch.randn(heads)
    block_table, positions = torch.randperm(8).int(), torch.arange(length).int()

    def attend(*spans):
        cache = torch.full((8, 1, 16, rank + rope), torch.nan, dtype=dtype)
        outputs = [
            torch.ops.tgi_cpu.attention(
                *(query[span], latent[span], latent[span, :, :rank], cache, None),
                *(block_table, torch.zeros_like(positions[span]), positions[span].repeat_interleave(2)),
                *(0.2, chunk, 0.0, True, 0, sinks, None, packed.key_weight, packed.value_weight),
            )
            for span in spans
        ]
        return torch.cat(outputs)

    stored = latent[:, 0].to(dtype).float()
    key, value = (stored[:, :rank] @ weight.mT for weight in weights)
    scores = 0.2 * query.transpose(0, 1) @ torch.cat([key, stored[:, rank:].expand(heads, -1, -1)], -1).mT
    chunks = positions // (chunk or length)
    is_visible = (positions[:, None] >= positions) & (chunks[:, None] == chunks)
    shares = scores.exp() * is_visible
    expected = shares / (shares.sum(-1, keepdim=True) + sinks.exp()[:, None, None]) @ value
    whole = attend(slice(None))
    torch.testing.assert_close(whole, expected.transpose(0, 1), rtol=1e-4, atol=1e-4)
    assert torch.equal(attend(slice(0, cut), slice(cut, cut + 1), slice(cut + 1, None)), whole)
