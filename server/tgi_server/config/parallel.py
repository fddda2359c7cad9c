"""The ranks' layout and their cards. A replica is a pipeline of stages, each a tensor-parallel group."""

import subprocess
from typing import Literal

from msgspec import Struct

from tgi_server.config import environment
from tgi_server.config.config import Config
from tgi_server.protocol.errors import ConfigError

Role = Literal["both", "prefill", "decode"]


class ParallelLayout(Struct, frozen=True):
    """The tensor-, pipeline- and data-parallel sizes, and how many of the replicas only prefill."""

    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    prefill_replicas: int = 0
    splits_experts: bool = False  # expert parallelism: the tensor-parallel ranks each have whole experts

    @classmethod
    def of(cls, config: Config) -> "ParallelLayout":
        parallel = config.parallel
        return cls(
            tensor=parallel.num_shard or 1,
            pipeline=parallel.pipeline_parallel_size,
            data=parallel.data_parallel_size,
            prefill_replicas=parallel.prefill_replicas,
            splits_experts=parallel.enable_expert_parallel and (parallel.num_shard or 1) > 1,
        )

    @property
    def replica_size(self) -> int:
        """The number of ranks in one replica."""
        return self.tensor * self.pipeline

    @property
    def size(self) -> int:
        return self.replica_size * self.data

    def role(self, replica: int) -> Role:
        """Returns which phases of a request the replica runs, which differ under disaggregated prefill."""
        if not self.prefill_replicas:
            return "both"
        return "prefill" if replica < self.prefill_replicas else "decode"

    def rank_infos(self, replica: int) -> list["RankInfo"]:
        """Returns a replica's ranks, placed as if all the ranks were on one host."""
        first = replica * self.replica_size
        return [RankInfo(self, replica, rank, first + rank, self.size) for rank in range(self.replica_size)]


class RankInfo(Struct, frozen=True):
    """One rank's position in the layout and on its host. The default is an engine of a single rank."""

    parallel: ParallelLayout = ParallelLayout()
    replica: int = 0
    rank: int = 0  # within its replica, where rank 0 runs the scheduler
    # Its index among the ranks that divide the same visible devices between them, and their number.
    local_index: int = 0
    local_count: int = 1

    @property
    def pipeline_rank(self) -> int:
        """The pipeline-parallel rank."""
        return self.rank // self.parallel.tensor

    @property
    def tensor_rank(self) -> int:
        """The tensor-parallel rank."""
        return self.rank % self.parallel.tensor

    @property
    def index(self) -> int:
        """The global rank, across all the replicas."""
        return self.replica * self.parallel.replica_size + self.rank


SINGLE_RANK = RankInfo()


# For each device, the variable that restricts its cards and the command that lists them all.
_CARD_SOURCES = {
    "hpu": ("HABANA_VISIBLE_MODULES", ("hl-smi", "-Q", "module_id", "-f", "csv,noheader")),
    "cuda": ("CUDA_VISIBLE_DEVICES", ("nvidia-smi", "--query-gpu=index", "--format=csv,noheader")),
}
_LISTING_TIMEOUT_SECONDS = 30


def visible_cards(config: Config, device: str) -> list[str]:
    """Returns the ids of the cards that the launch may use. It is empty if none can be found."""
    if config.parallel.device_ids:
        return list(map(str, config.parallel.device_ids))
    if device == "auto":
        return visible_cards(config, "hpu") or visible_cards(config, "cuda")
    if device not in _CARD_SOURCES:
        return []
    if (named := _named_cards(device)) is not None:
        return named
    _, command = _CARD_SOURCES[device]
    try:
        listing = subprocess.check_output(
            command, timeout=_LISTING_TIMEOUT_SECONDS, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return sorted(filter(str.isdecimal, listing.decode(errors="replace").split()), key=int)


def choose_card(rank_info: RankInfo, config: Config, device: str) -> str | None:
    """Returns the id of the rank's card, or None to leave the choice to the device's own software."""
    # CUDA itself keeps to its variable. Gaudi's software takes any free card unless it is given one.
    allowed = _named_cards(device) if device == "hpu" else None
    if allowed is not None:
        _check_modules(allowed, config)
    if rank_info.parallel.size == 1 and not config.parallel.device_ids:
        if allowed is None:
            return None
        inherited = environment.variables().get("HLS_MODULE_ID")
        return inherited if inherited in allowed else allowed[0]
    cards = visible_cards(config, device)
    if cards and len(cards) < rank_info.local_count:
        raise ConfigError(
            f"{rank_info.local_count} ranks need a card each, and there are {len(cards)} "
            f"({', '.join(cards)}): lower --num-shard, --pipeline-parallel-size or --data-parallel-size."
        )
    return cards[rank_info.local_index] if cards else None


def _named_cards(device: str) -> list[str] | None:
    """Returns the cards that the device's variable lists, or None if it allows all."""
    named = environment.variables().get(_CARD_SOURCES[device][0], "all")
    return None if named.lower() == "all" else list(dict.fromkeys(named.replace(",", " ").split()))


def _check_modules(allowed: list[str], config: Config) -> None:
    if not allowed or not all(map(str.isdecimal, allowed)):
        raise ConfigError("HABANA_VISIBLE_MODULES cannot be used: expected module ids, such as 4,5,6,7.")
    if others := [card for card in map(str, config.parallel.device_ids) if card not in allowed]:
        raise ConfigError(
            f"--device-ids names {', '.join(others)}, and HABANA_VISIBLE_MODULES allows only "
            f"{', '.join(allowed)}: choose from those, or unset the variable."
        )
