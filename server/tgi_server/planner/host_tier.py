"""Sizes the host tier, which keeps what the device's prefix cache evicts."""

from collections.abc import Sequence

from msgspec import Struct

from tgi_server.planner.limits import Limits
from tgi_server.planner.memory import cache_bytes_per_token, feature_bytes_per_token
from tgi_server.planner.specs import DeviceSpec, ModelSpec
from tgi_server.protocol.errors import ConfigError
from tgi_server.utils.memory import format_bytes


class HostTier(Struct, frozen=True):
    """The host memory of one replica. Each rank holds its own part of every block."""

    # Of each layer group. A sliding window has as many as the others, since a later turn may part from the
    # cached tokens anywhere, as when a chat template drops the thinking.
    blocks: int = 0
    states: int = 0  # of recurrent layers
    bytes: int = 0


def plan_host_tier(
    size: int | None, limits: Limits, ranks: Sequence[ModelSpec], device: DeviceSpec
) -> HostTier:
    """Divides --kv-offload-size between blocks and recurrent states, in the proportion of the device's."""
    if size is None:
        return HostTier()
    block_bytes = limits.block_size * sum(
        cache_bytes_per_token(model, device) + feature_bytes_per_token(model, device) for model in ranks
    )
    state_bytes = sum(model.state_bytes for model in ranks)
    if size < block_bytes + state_bytes:
        raise ConfigError(
            f"--kv-offload-size is {size:,} bytes, but the shortest cached prefix takes "
            f"{format_bytes(block_bytes + state_bytes)}. Give a larger size with its unit, such as 16GiB."
        )
    states = 0
    if state_bytes:
        on_device = limits.num_kv_blocks * block_bytes + limits.num_states * state_bytes
        states = max(min(size * limits.num_states // on_device, (size - block_bytes) // state_bytes), 1)
    blocks = (size - states * state_bytes) // block_bytes if block_bytes else 0
    return HostTier(blocks, states, blocks * block_bytes + states * state_bytes)
