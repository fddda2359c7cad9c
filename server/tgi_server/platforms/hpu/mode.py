"""Chooses Gaudi's execution mode, which is fixed for a process once torch is imported."""

from typing import NamedTuple

from tgi_server.config.config import Config
from tgi_server.config.groups import Execution


class Mode(NamedTuple):
    """An execution mode, why it was chosen, and the kinds of bucket that HPU graphs capture."""

    execution: Execution
    reason: str
    graph_kinds: tuple[str, ...] = ()

    @property
    def is_lazy(self) -> bool:
        return self.execution == "graphs"


def choose_mode(config: Config) -> Mode:
    """Follows --execution, or else tgi-gaudi's variables."""
    execution: Execution
    if config.platform.execution is not None:
        execution, reason = config.platform.execution, "as --execution asks"
    elif config.gaudi.pt_hpu_lazy_mode is not None:
        execution = "graphs" if config.gaudi.pt_hpu_lazy_mode else "compile"
        reason = f"as PT_HPU_LAZY_MODE={config.gaudi.pt_hpu_lazy_mode:d} asks"
    elif config.gaudi.enable_hpu_graph:
        execution, reason = "graphs", "as ENABLE_HPU_GRAPH=true asks"
    else:
        execution, reason = "compile", "the default on Gaudi"

    if execution != "graphs":
        unused = [name.upper() for name in ("enable_hpu_graph", "limit_hpu_graph") if config.settings()[name]]
        return Mode(execution, f"{reason}; {' and '.join(unused)} cannot apply" if unused else reason)
    if config.platform.execution is None and config.gaudi.enable_hpu_graph is False:
        return Mode(execution, f"{reason}; ENABLE_HPU_GRAPH=false leaves lazy mode with nothing captured")
    if config.gaudi.limit_hpu_graph:
        return Mode(execution, f"{reason}; LIMIT_HPU_GRAPH keeps prefill out", ("decode", "sample"))
    return Mode(execution, reason, ("prefill", "decode", "sample"))
