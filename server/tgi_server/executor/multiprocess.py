"""Puts one rank of a mesh together. A replica's first becomes its engine, and the others follow that one."""

import ipaddress
import logging
import socket
from typing import Any

import msgspec
import psutil
import torch
from msgspec.structs import replace
from torch.distributed import FileStore, TCPStore  # type: ignore[attr-defined]

from tgi_server.config import environment
from tgi_server.config.parallel import RankInfo
from tgi_server.engine.bucket_stats import with_counting
from tgi_server.engine.core import EngineCore
from tgi_server.engine.kv_cache.connector import Handover
from tgi_server.engine.step import Runner
from tgi_server.executor.create_engine import build_engine
from tgi_server.executor.lockstep import LockstepRunner, step_handlers
from tgi_server.executor.rank_rpc import Handlers, Ranks, follow, gather_workers
from tgi_server.executor.supervision.child_main import Rendezvous
from tgi_server.layers.collectives import PATIENCE
from tgi_server.model.engine_config import EngineConfig
from tgi_server.model.parallel.partition import RankPartition, StageParts
from tgi_server.model.parallel.planning import tightness
from tgi_server.planner.planner import Plan
from tgi_server.protocol.errors import StartupError
from tgi_server.protocol.messages import EngineInfo
from tgi_server.utils.sizes import format_bytes
from tgi_server.worker.block_copies import BlockCopier, ReplicaBlocks
from tgi_server.worker.rehearsal import RehearsingRunner
from tgi_server.worker.stage import StageRunner
from tgi_server.worker.worker import equip, load_rank

logger = logging.getLogger(__name__)


class Rank:
    def __init__(
        self, engine_config: EngineConfig, rank_info: RankInfo, rendezvous: Rendezvous, secret: bytes
    ) -> None:
        self._rank_info = rank_info
        self._rendezvous = rendezvous
        self._secret = secret
        self._store: Any = None
        if rank_info.mesh.replica_size > 1:
            self._store = _open_store(rendezvous, rank_info)
            engine_config = engine_config._replace(plan=self._agree(engine_config))
            environment.export({"GLOO_SOCKET_IFNAME": _interface(rendezvous.own_host)}, override=False)
            engine_config.device.collectives.join(self._store, rank_info)
        self._engine_config = engine_config
        self._runner, self._handlers = self._load()

    def lead(self) -> tuple[EngineCore, EngineInfo]:
        engine_config, rank_info, rendezvous = self._engine_config, self._rank_info, self._rendezvous
        runner, handlers = self._runner, self._handlers
        ranks = Ranks(handlers)
        if self._store is not None:
            address = f"{rendezvous.path}-line" if rendezvous.own_host is None else (rendezvous.own_host, 0)
            workers = gather_workers(self._store, rank_info.mesh.replica_size - 1, address, self._secret)
            ranks = Ranks(handlers, workers)
            runner = LockstepRunner(runner, ranks, rank_info)
        engine, info = build_engine(
            engine_config, lambda given: with_counting(runner, given.config, given.plan)
        )
        if rank_info.mesh.prefill_replicas:
            plan = engine_config.plan
            layout = repr((info.model_sha, plan.device.attends_in_place, plan.device.cache_dtype))
            engine.plugins.append(Handover(engine.scheduler, ReplicaBlocks(ranks, plan.limits, layout)))
        return engine, equip(engine, info, engine_config, self._loaded, ranks)

    def follow(self) -> None:
        follow(self._store, self._rank_info.rank, self._handlers, self._runner, self._secret)

    def _agree(self, engine_config: EngineConfig) -> Plan:
        self._store.set(
            f"plan {self._rank_info.rank}",
            msgspec.json.encode((engine_config.checkpoint.sha, engine_config.plan)),
        )
        keys = (f"plan {rank}" for rank in range(self._rank_info.mesh.replica_size))
        offers = [msgspec.json.decode(self._store.get(key), type=tuple[str | None, Plan]) for key in keys]
        if len({(sha, plan.device.execution, plan.device.activation_dtype) for sha, plan in offers}) > 1:
            raise StartupError(
                "The ranks differ in the model's commit or their execution: give --revision and --execution."
            )
        tightest = min((plan for _, plan in offers), key=tightness)
        return replace(engine_config.plan, limits=tightest.limits, buckets=tightest.buckets)

    def _load(self) -> tuple[Runner, Handlers]:
        (_, _, structure, device, plan), rank_info = self._engine_config, self._rank_info
        before = device.peak_memory()
        self._loaded = load_rank(self._engine_config, RankPartition(structure, rank_info), rank_info.index)
        parts, model, runner, peak, handlers, *_ = self._loaded
        sizes = map(format_bytes, (plan.memory.weights, before, peak))
        logger.info(
            "Rank %d has loaded its %s of weights; its peak went from %s to %s.", rank_info.index, *sizes
        )
        if device.compiles_each_shape and rank_info.mesh.tensor * rank_info.mesh.data > 1:
            runner = RehearsingRunner(runner, plan.buckets, device, rank_info)
        if rank_info.mesh.pipeline > 1:
            assert isinstance(parts, StageParts)
            parts.incoming = torch.zeros_like(model.state.hidden) if rank_info.stage else None
            runner = StageRunner(runner, parts.incoming, model.state.hidden, device, rank_info)
        copies = (
            BlockCopier(model.state, plan.limits, device).handlers()
            if rank_info.mesh.prefill_replicas
            else {}
        )
        return runner, {**step_handlers(runner, rank_info), **copies, **handlers}


def _open_store(rendezvous: Rendezvous, rank_info: RankInfo) -> Any:
    count = rank_info.mesh.replica_size
    if rendezvous.own_host is not None:
        descriptor = None
        if not rank_info.rank:  # by itself, the store would listen on every address of the host
            family = socket.AF_INET6 if ":" in rendezvous.host else socket.AF_INET
            descriptor = socket.create_server((rendezvous.host, rendezvous.port), family=family).detach()
        return TCPStore(
            rendezvous.host, rendezvous.port, count, not rank_info.rank, PATIENCE, master_listen_fd=descriptor
        )
    store = FileStore(rendezvous.path, count)
    store.set_timeout(PATIENCE)
    return store


def _interface(host: str | None) -> str:
    """By itself, gloo listens wherever the host's name points."""
    if host is None or ipaddress.ip_address(host).is_loopback:
        return "lo"
    owners = (name for name, own in psutil.net_if_addrs().items() if host in [each.address for each in own])
    return next(owners, "eth0")
