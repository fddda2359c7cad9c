"""Facts to plan with, and a strategy for the limits that an operator might set."""

from hypothesis import assume
from hypothesis import strategies as st
from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.planner.specs import DeviceSpec, KVCacheSpec, LinearSpec, ModelSpec
from tgi_server.protocol.errors import ConfigError

GIB = 2**30
LLAMA_7B = ModelSpec(
    checkpoint_dtype="float16",
    max_positions=4096,
    vocab_size=32000,
    hidden_size=4096,
    widest_activation=22016,
    linear_parameters=6_607_077_376,
    other_parameters=131_338_240,
    cache_groups=(KVCacheSpec(layers=tuple(range(32)), heads=32, kv_heads=32, head_dim=128),),
    linears=(  # all the decoder's linear layers are one here
        LinearSpec(name="layers", outputs=1_581_056, inputs=4096, in_layer=True),
        LinearSpec(name="lm_head", outputs=32000, inputs=4096, in_layer=False),
    ),
)
FLAT = DeviceSpec(
    name="card",
    execution="eager",
    execution_reason="",
    dtype="bfloat16",
    linear_dtype="bfloat16",
    activation_dtype="bfloat16",
    attends_in_place=False,
    available_bytes=96 * GIB,
    runtime_bytes=GIB,
    default_block_size=128,
    default_prefill_tokens=2048,
    default_cache_bytes=None,
)
IN_PLACE = replace(FLAT, attends_in_place=True, default_block_size=16, default_cache_bytes=2 * GIB)
devices = st.sampled_from([FLAT, IN_PLACE])


@st.composite
def configs(draw, longest=4095, budget=100_000, rows=600):
    def optional(low, high):
        return draw(st.none() | st.integers(low, high))

    try:
        return Config.from_settings(
            model_id="m",
            max_input_tokens=optional(1, longest),
            max_total_tokens=optional(2, longest),
            max_batch_prefill_tokens=optional(1, 2 * longest),
            max_batch_total_tokens=optional(2, budget),
            max_batch_size=optional(1, rows),
            block_size=draw(st.sampled_from([None, 16, 48, 128])),
            batch_bucket_size=optional(1, 64),
            prefill_batch_bucket_size=optional(1, 8),
            pad_sequence_to_multiple_of=optional(1, 300),
        )
    except ConfigError:
        assume(False)
