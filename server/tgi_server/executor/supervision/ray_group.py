"""A replica whose ranks Ray places, each with a card of its own, on as few hosts as will hold them."""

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
from tgi_server.executor.supervision import log_relay
from tgi_server.executor.supervision.child_main import EXPLAINED_FAILURE, ChildArguments, Rendezvous
from tgi_server.executor.supervision.rank_group import most_telling
from tgi_server.executor.supervision.ray_agent import Agent, Place, Report
from tgi_server.protocol.errors import StartupError, missing_extra
from tgi_server.protocol.heartbeat import Heartbeat, Phase, open_page

logger = logging.getLogger(__name__)

_RESOURCES: dict[DeviceName, str] = {"hpu": "HPU", "cuda": "GPU"}
_LOOPBACK = "127.0.0.1"
_REPORT_SECONDS = 0.2
_PLACING_SECONDS = 10
# A node's own value wins. Folders are not passed on, as they differ from host to host.
_PASSED_ON = (*environment.HUB_TOKEN_NAMES, "HF_ENDPOINT", "HF_HUB_OFFLINE")


@contextlib.contextmanager
def connect(config: Config) -> Iterator[Config]:
    """Gives the config with its device settled."""
    environment.export({"RAY_USAGE_STATS_ENABLED": "0"})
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
    signal.signal(signal.SIGTERM, handler)  # Ray's own would exit without a drain
    try:
        found = (device for device, resource in _RESOURCES.items() if resource in ray.cluster_resources())
        yield config.with_settings(device=next(found, "cpu")) if config.platform.device == "auto" else config
    finally:
        ray.shutdown()


class RayGroup:
    """A thread talks to Ray, and mirrors the first rank's pulse on this host's page."""

    def __init__(self, module: str, folder: str, replica: int, page: int, config: Config) -> None:
        self._module = module
        self._folder = folder
        self._replica = replica
        self._heartbeat = open_page(page)
        self._config = config
        self._code: int | None = None
        self._seconds = 0.0
        self._is_stopped = self._wants_dump = False
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._live, name="ray", daemon=True)
        self._thread.start()

    def poll(self) -> int | None:
        return self._code

    def processor_seconds(self) -> float:
        return self._seconds

    def is_stopped(self) -> bool:
        return self._is_stopped

    def dump(self) -> None:
        self._wants_dump = True

    def kill(self) -> None:
        self._is_over.set()

    def close(self, flush_seconds: float = 0) -> None:
        self.kill()
        self._thread.join(_PLACING_SECONDS)
        self._heartbeat.address = b""

    def _live(self) -> None:
        import ray

        resource, code = _RESOURCES.get(self._config.platform.device), -signal.SIGKILL.value
        bundle = {"CPU": 1.0} | ({resource: 1.0} if resource else {})
        try:
            group = ray.util.placement_group(
                [bundle] * ParallelLayout.of(self._config).replica_size, strategy="PACK"
            )
            try:
                self._wait_for_room(group, bundle)
                code = self._follow(self._start(group, bundle))
            finally:
                ray.util.remove_placement_group(group)  # with its agents, whose janitors end the ranks
        except _OverError:
            pass
        except Exception as error:
            if "tgi_server" in str(error) and "ModuleNotFoundError" in str(error):
                logger.error("A Ray node lacks tgi-hpu: run the same image on every node.")
                code = EXPLAINED_FAILURE
            else:
                logger.error("Ray has lost a rank of replica %d (%s).", self._replica, type(error).__name__)
                logger.debug("Ray's reason: %s", error)
        self._code = code

    def _wait_for_room(self, group: Any, bundle: dict[str, float]) -> None:
        import ray

        ready, complain_at = group.ready(), time.monotonic() + _PLACING_SECONDS
        while not ray.wait([ready], timeout=_REPORT_SECONDS)[0]:
            self._check()
            self._heartbeat.beat(Phase.LOADING)  # a node may take any time to come
            if time.monotonic() > complain_at:
                count, complain_at = group.bundle_count, float("inf")
                logger.warning("Replica %d waits until Ray has %d x %s free.", self._replica, count, bundle)

    def _start(self, group: Any, bundle: dict[str, float]) -> list[Any]:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        cards = {name: count for name, count in bundle.items() if name not in ("CPU", "GPU")}
        actor: Any = ray.remote(num_cpus=1, num_gpus=bundle.get("GPU", 0), resources=cards)(Agent)
        agents = [
            actor.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)).remote()
            for index in range(group.bundle_count)
        ]
        places: list[Place] = self._get([agent.place.remote() for agent in agents])
        # Neighbours in rank share their tensors, and so should share a host.
        seated = sorted(zip(places, agents, strict=True), key=lambda pair: pair[0].host)
        host, (meeting_port, engine_port) = seated[0][0]
        address = (f"[{host}]:{engine_port}" if ":" in host else f"{host}:{engine_port}").encode()
        config, given = self._config.with_settings(api_key=()), environment.variables()
        variables = {name: text for name, text in given.items() if name.startswith((*_PASSED_ON, "PT_HPU_"))}
        # The rendezvous and the collectives cannot ask for the secret, so they avoid the network if they can.
        is_one_host = all(place.host == host for place in places)
        adapters = launch_adapters.read_copies(self._folder, config)
        starts = []
        for rank, (place, agent) in enumerate(seated):
            first_host, own_host = (_LOOPBACK, _LOOPBACK) if is_one_host else (host, place.host)
            rendezvous = Rendezvous(host=first_host, port=meeting_port, own_host=own_host)
            task = ChildArguments(
                config=config,
                rank_info=RankInfo(ParallelLayout.of(config), self._replica, rank),
                rendezvous=rendezvous,
            )
            arguments = msgspec.json.encode(task), address, self._heartbeat.secret, variables, adapters
            starts.append(agent.start.remote(self._module, *arguments))
        self._get(starts)
        self._heartbeat.address = address
        logger.info("Replica %d has its ranks on %s.", self._replica, ", ".join(p.host for p, _ in seated))
        return [agent for _, agent in seated]

    def _follow(self, agents: list[Any]) -> int:
        beats, own = 0, self._heartbeat
        while True:
            wants_dump, self._wants_dump = self._wants_dump, False
            reports: list[Report] = self._get([agent.report.remote(wants_dump) for agent in agents])
            for line in (line for report in reports for line in report.lines):
                log_relay.pass_on(self._module, self._config.observability.json_output, line)
            self._seconds = sum(report.processor_seconds for report in reports)
            self._is_stopped = any(report.is_stopped for report in reports)
            if (heartbeat := Heartbeat.from_buffer_copy(reports[0].heartbeat)).beats != beats:
                beats, own.model_sha = heartbeat.beats, heartbeat.model_sha
                own.was_ready |= heartbeat.was_ready
                own.beat(Phase(heartbeat.phase))
            own.phase = heartbeat.phase  # it also changes between beats
            if (code := most_telling(report.code for report in reports)) is not None:
                return code
            self._is_over.wait(_REPORT_SECONDS)

    def _get(self, calls: list[Any]) -> list[Any]:
        import ray

        while True:
            self._check()
            with contextlib.suppress(ray.exceptions.GetTimeoutError):
                return ray.get(calls, timeout=_REPORT_SECONDS)

    def _check(self) -> None:
        if self._is_over.is_set():
            raise _OverError


class _OverError(Exception):
    pass
