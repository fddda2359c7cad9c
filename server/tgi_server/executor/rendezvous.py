"""How the ranks of a replica find each other, agree on one plan, and form a process group."""

import ipaddress
import socket
from typing import Any

import msgspec
import psutil
from msgspec.structs import replace
from torch.distributed import FileStore, TCPStore  # type: ignore[attr-defined]

from tgi_server.config import environment
from tgi_server.config.parallel import RankInfo
from tgi_server.executor.rank_rpc import RemoteWorker, accept_workers, serve_worker
from tgi_server.executor.supervision.child_main import Rendezvous
from tgi_server.layers.collectives import PEER_TIMEOUT
from tgi_server.model.engine_config import EngineConfig
from tgi_server.model.parallel.planning import cache_capacity
from tgi_server.planner.planner import Plan
from tgi_server.protocol.errors import StartupError
from tgi_server.worker.worker import Worker


class ReplicaGroup:
    """One rank's membership in a replica of several ranks."""

    def __init__(self, rank_info: RankInfo, rendezvous: Rendezvous, secret: bytes = b"") -> None:
        self._rank_info = rank_info
        self._rendezvous = rendezvous
        self._secret = secret
        self._store = _open_store(rendezvous, rank_info)

    def join(self, engine_config: EngineConfig) -> EngineConfig:
        """Waits for the other ranks, and returns the configuration with the limits that fit them all."""
        engine_config = engine_config._replace(plan=self._agree_on_plan(engine_config))
        environment.export({"GLOO_SOCKET_IFNAME": _interface(self._rendezvous.own_host)}, override=False)
        engine_config.device.collectives.join(self._store, self._rank_info)
        return engine_config

    def accept_workers(self) -> list[RemoteWorker]:
        """On the first rank, waits until the others have loaded their weights and connected."""
        path, host = self._rendezvous.path, self._rendezvous.own_host
        address = f"{path}-line" if host is None else (host, 0)
        return accept_workers(self._store, self._rank_info.parallel.replica_size - 1, address, self._secret)

    def serve(self, worker: Worker) -> None:
        """On any other rank, runs the first rank's calls. It never returns."""
        serve_worker(self._store, self._rank_info.rank, worker, self._secret)

    def _agree_on_plan(self, engine_config: EngineConfig) -> Plan:
        own = msgspec.json.encode((engine_config.checkpoint.sha, engine_config.plan))
        self._store.set(f"plan {self._rank_info.rank}", own)
        keys = (f"plan {rank}" for rank in range(self._rank_info.parallel.replica_size))
        plans = [msgspec.json.decode(self._store.get(key), type=tuple[str | None, Plan]) for key in keys]
        if len({(sha, plan.device.execution, plan.device.activation_dtype) for sha, plan in plans}) > 1:
            raise StartupError(
                "The ranks differ in the model's commit or their execution: give --revision and --execution."
            )
        tightest = min((plan for _, plan in plans), key=lambda plan: cache_capacity(plan.limits))
        return replace(
            engine_config.plan, limits=tightest.limits, buckets=tightest.buckets, cost=tightest.cost
        )


def _open_store(rendezvous: Rendezvous, rank_info: RankInfo) -> Any:
    count = rank_info.parallel.replica_size
    if rendezvous.own_host is not None:
        descriptor = None
        if not rank_info.rank:  # by itself, the store would listen on every address of the host
            family = socket.AF_INET6 if ":" in rendezvous.host else socket.AF_INET
            descriptor = socket.create_server((rendezvous.host, rendezvous.port), family=family).detach()
        return TCPStore(
            rendezvous.host,
            rendezvous.port,
            count,
            not rank_info.rank,
            PEER_TIMEOUT,
            master_listen_fd=descriptor,
        )
    store = FileStore(rendezvous.path, count)
    store.set_timeout(PEER_TIMEOUT)
    return store


def _interface(host: str | None) -> str:
    """Returns the network interface for gloo, which would otherwise listen wherever the host name points."""
    if host is None or ipaddress.ip_address(host).is_loopback:
        return "lo"
    owners = (name for name, own in psutil.net_if_addrs().items() if host in [each.address for each in own])
    return next(owners, "eth0")
