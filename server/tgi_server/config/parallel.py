"""How the ranks are arranged: replicas, each a pipeline of stages, each a group that shares its tensors."""

from typing import Literal

from msgspec import Struct

from tgi_server.config.config import Config

Role = Literal["both", "prefill", "decode"]


class ParallelLayout(Struct, frozen=True):
    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    prefill_replicas: int = 0

    @classmethod
    def of(cls, config: Config) -> "ParallelLayout":
        sizes = (
            config.parallel.num_shard or 1,
            config.parallel.pipeline_parallel_size,
            config.parallel.data_parallel_size,
        )
        return cls(*sizes, config.parallel.prefill_replicas)

    @property
    def replica_size(self) -> int:
        return self.tensor * self.pipeline

    @property
    def size(self) -> int:
        return self.replica_size * self.data

    def role(self, replica: int) -> Role:
        return (
            "both"
            if not self.prefill_replicas
            else "prefill"
            if replica < self.prefill_replicas
            else "decode"
        )

    def rank_infos(self, replica: int) -> list["RankInfo"]:
        """As they are when all share one host."""
        first = replica * self.replica_size
        return [RankInfo(self, replica, rank, first + rank, self.size) for rank in range(self.replica_size)]


class RankInfo(Struct, frozen=True):
    """One rank's place. The default is that of a lone engine."""

    mesh: ParallelLayout = ParallelLayout()
    replica: int = 0
    rank: int = 0  # in its replica, whose rank 0 schedules for all
    # Among the ranks that share out the devices which this one sees.
    local_index: int = 0
    local_count: int = 1

    @property
    def stage(self) -> int:
        return self.rank // self.mesh.tensor

    @property
    def shard(self) -> int:
        return self.rank % self.mesh.tensor

    @property
    def index(self) -> int:
        """In the whole mesh."""
        return self.replica * self.mesh.replica_size + self.rank


SINGLE_RANK = RankInfo()
