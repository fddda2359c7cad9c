"""The layout of the ranks. A replica is a pipeline of stages, and a stage is a tensor-parallel group."""

from typing import Literal

from msgspec import Struct

from tgi_server.config.config import Config

Role = Literal["both", "prefill", "decode"]


class ParallelLayout(Struct, frozen=True):
    """The tensor-, pipeline- and data-parallel sizes, and how many of the replicas only prefill."""

    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    prefill_replicas: int = 0

    @classmethod
    def of(cls, config: Config) -> "ParallelLayout":
        parallel = config.parallel
        return cls(
            tensor=parallel.num_shard or 1,
            pipeline=parallel.pipeline_parallel_size,
            data=parallel.data_parallel_size,
            prefill_replicas=parallel.prefill_replicas,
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

    mesh: ParallelLayout = ParallelLayout()
    replica: int = 0
    rank: int = 0  # within its replica, where rank 0 runs the scheduler
    # Its index among the ranks that divide the same visible devices between them, and their number.
    local_index: int = 0
    local_count: int = 1

    @property
    def stage(self) -> int:
        """The pipeline-parallel rank."""
        return self.rank // self.mesh.tensor

    @property
    def shard(self) -> int:
        """The tensor-parallel rank."""
        return self.rank % self.mesh.tensor

    @property
    def index(self) -> int:
        """The global rank, across all the replicas."""
        return self.replica * self.mesh.replica_size + self.rank


SINGLE_RANK = RankInfo()
