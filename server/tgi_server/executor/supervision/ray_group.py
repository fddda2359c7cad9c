"""Runs a replica's ranks on Ray, each with its own device, on as few hosts as will hold them."""

import contextlib
import importlib
import logging
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from tgi_server.config import environment, launch_adapters
from tgi_server.config.config import Config
from tgi_server.config.groups import DeviceName
from tgi_server.config.parallel import ParallelLayout, RankInfo
from tgi_server.executor.supervision.child_main import EXPLAINED_FAILURE, ChildArguments, Rendezvous
from tgi_server.executor.supervision.child_process import relay_log_line
from tgi_server.executor.supervision.rank_group import primary_exit_code
from tgi_server.executor.supervision.ray_actor import NodeAddress, RankActor, RankStatus
from tgi_server.protocol.errors import StartupError, missing_extra
from tgi_server.protocol.heartbeat import Heartbeat, Phase, open_heartbeat

logger = logging.getLogger(__name__)

_RESOURCES: dict[DeviceName, str] = {"hpu": "HPU", "cuda": "GPU"}
_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.2
_PLACEMENT_SECONDS = 10
# A node's own value takes precedence. Folders are not forwarded, as they differ from host to host.
_FORWARDED_VARIABLES = (*environment.HUB_TOKEN_NAMES, "HF_ENDPOINT", "HF_HUB_OFFLINE")


@contextlib.contextmanager
def connect(config: Config) -> Iterator[Config]:
    """Connects to Ray, and yields the config with `--device auto` resolved from the cluster's resources."""
    environment.export({"RAY_USAGE_STATS_ENABLED": "0"})
    # Ray tries to connect 20 times by default, for about 40 s each, before it reports a wrong address.
    environment.export({"RAY_NUM_REDIS_GET_RETRIES": "1"}, override=False)
    try:
        ray = importlib.import_module("ray")
    except ImportError:
        raise missing_extra("--ray-address", "Ray", "ray") from None
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(config.parallel.ray_address, configure_logging=False, log_to_driver=False)
    except Exception as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise StartupError(
            f"Ray does not answer at {config.parallel.ray_address} ({cause}): check --ray-address."
        ) from None
    # Ray's own handler would exit without a drain. Neither Ray nor we can set one from `LLM`'s thread.
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
    try:
        found = (device for device, resource in _RESOURCES.items() if resource in ray.cluster_resources())
        yield config.with_settings(device=next(found, "cpu")) if config.platform.device == "auto" else config
    finally:
        ray.shutdown()


class RayRankGroup:
    """A replica's ranks as Ray actors in one placement group.

    A thread makes all calls to Ray, and copies the heartbeat of rank 0 to this host's shared memory.
    """

    def __init__(self, module: str, folder: str, replica: int, heartbeat_fd: int, config: Config) -> None:
        self._module = module
        self._folder = folder
        self._replica = replica
        self._heartbeat = open_heartbeat(heartbeat_fd)
        self._config = config
        self._exit_code: int | None = None
        self._cpu_seconds = 0.0
        self._is_stopped = self._wants_dump = False
        self._killed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ray", daemon=True)
        self._thread.start()

    def poll(self) -> int | None:
        return self._exit_code

    def cpu_seconds(self) -> float:
        return self._cpu_seconds

    def is_stopped(self) -> bool:
        return self._is_stopped

    def dump_stacks(self) -> None:
        self._wants_dump = True

    def kill(self) -> None:
        self._killed.set()

    def close(self, flush_seconds: float = 0) -> None:
        self.kill()
        self._thread.join(_PLACEMENT_SECONDS)
        self._heartbeat.address = b""

    def _run(self) -> None:
        import ray

        resource, code = _RESOURCES.get(self._config.platform.device), -signal.SIGKILL.value
        bundle = {"CPU": 1.0} | ({resource: 1.0} if resource else {})
        try:
            group = ray.util.placement_group(
                [bundle] * ParallelLayout.of(self._config).replica_size, strategy="PACK"
            )
            try:
                self._wait_for_placement(group, bundle)
                code = self._monitor(self._start(group, bundle))
            finally:
                ray.util.remove_placement_group(group)  # this ends the actors, whose reapers kill the ranks
        except _KilledError:
            pass
        except Exception as error:
            if "tgi_server" in str(error) and "ModuleNotFoundError" in str(error):
                logger.error("A Ray node lacks tgi-hpu: run the same image on every node.")
                code = EXPLAINED_FAILURE
            else:
                logger.error("Ray has lost a rank of replica %d (%s).", self._replica, type(error).__name__)
                logger.debug("Ray's reason: %s", error)
        self._exit_code = code

    def _wait_for_placement(self, group: Any, bundle: dict[str, float]) -> None:
        import ray

        ready, warn_at = group.ready(), time.monotonic() + _PLACEMENT_SECONDS
        while not ray.wait([ready], timeout=_POLL_SECONDS)[0]:
            self._raise_if_killed()
            self._heartbeat.beat(Phase.LOADING)  # there is no limit on the wait for a node
            if time.monotonic() > warn_at:
                count, warn_at = group.bundle_count, float("inf")
                logger.warning("Replica %d waits until Ray has %d x %s free.", self._replica, count, bundle)

    def _start(self, group: Any, bundle: dict[str, float]) -> list[Any]:
        """Starts an actor and a rank in each bundle, and returns the actors in the order of their ranks."""
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        resources = {name: count for name, count in bundle.items() if name not in ("CPU", "GPU")}
        actor_class: Any = ray.remote(num_cpus=1, num_gpus=bundle.get("GPU", 0), resources=resources)(
            RankActor
        )
        actors = [
            actor_class.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)).remote()
            for index in range(group.bundle_count)
        ]
        nodes: list[NodeAddress] = self._get([actor.node_address.remote() for actor in actors])
        # Adjacent ranks are tensor-parallel peers, and so should share a host.
        by_rank = sorted(zip(nodes, actors, strict=True), key=lambda pair: pair[0].host)
        host, (rendezvous_port, engine_port) = by_rank[0][0]
        address = (f"[{host}]:{engine_port}" if ":" in host else f"{host}:{engine_port}").encode()
        config, own_variables = self._config.with_settings(api_key=()), environment.variables()
        variables = {
            name: text
            for name, text in own_variables.items()
            if name.startswith((*_FORWARDED_VARIABLES, "PT_HPU_"))
        }
        # The rendezvous and the collectives cannot ask for the secret, so they avoid the network if they can.
        is_one_host = all(node.host == host for node in nodes)
        adapters = launch_adapters.read_copies(self._folder, config)
        starts = []
        for rank, (node, actor) in enumerate(by_rank):
            first_host, own_host = (_LOOPBACK, _LOOPBACK) if is_one_host else (host, node.host)
            rendezvous = Rendezvous(host=first_host, port=rendezvous_port, own_host=own_host)
            child_arguments = ChildArguments(
                config=config,
                rank_info=RankInfo(ParallelLayout.of(config), self._replica, rank),
                rendezvous=rendezvous,
            )
            arguments = (
                msgspec.json.encode(child_arguments),
                address,
                self._heartbeat.secret,
                variables,
                adapters,
            )
            starts.append(actor.start.remote(self._module, *arguments))
        self._get(starts)
        self._heartbeat.address = address
        logger.info(
            "Replica %d has its ranks on %s.", self._replica, ", ".join(node.host for node, _ in by_rank)
        )
        return [actor for _, actor in by_rank]

    def _monitor(self, actors: list[Any]) -> int:
        """Relays the ranks' logs and heartbeat until one exits, and returns the exit code."""
        beats, mirror = 0, self._heartbeat
        while True:
            wants_dump, self._wants_dump = self._wants_dump, False
            statuses: list[RankStatus] = self._get([actor.status.remote(wants_dump) for actor in actors])
            for line in (line for status in statuses for line in status.lines):
                relay_log_line(self._module, self._config.observability.json_output, line)
            self._cpu_seconds = sum(status.cpu_seconds for status in statuses)
            self._is_stopped = any(status.is_stopped for status in statuses)
            heartbeats = [Heartbeat.from_buffer_copy(status.heartbeat) for status in statuses]
            if (heartbeat := heartbeats[0]).beats != beats:
                beats, mirror.model_sha = heartbeat.beats, heartbeat.model_sha
                mirror.was_ready |= heartbeat.was_ready
                mirror.beat(Phase(heartbeat.phase))
            mirror.phase = heartbeat.phase  # it also changes between beats
            if (code := primary_exit_code(status.exit_code for status in statuses)) is not None:
                mirror.error = next((each.error for each in heartbeats if each.error), b"")
                return code
            self._killed.wait(_POLL_SECONDS)

    def _get(self, calls: list[Any]) -> list[Any]:
        """Waits for the results of remote calls, unless the group is killed first."""
        import ray

        while True:
            self._raise_if_killed()
            with contextlib.suppress(ray.exceptions.GetTimeoutError):
                return ray.get(calls, timeout=_POLL_SECONDS)

    def _raise_if_killed(self) -> None:
        if self._killed.is_set():
            raise _KilledError


class _KilledError(Exception):
    """The group was killed while its thread was waiting for Ray."""
