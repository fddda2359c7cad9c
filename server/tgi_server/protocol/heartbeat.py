"""An engine's heartbeat, on a page of memory that the launcher and the router share with it.

It needs no thread and no system call, so it shows the progress of the engine's main thread alone.
"""

import ctypes
import enum
import mmap
import os

_MAX_ERROR_BYTES = 8192


class Phase(enum.IntEnum):
    LOADING = 0
    COMPILING = 1  # any work that may compile
    SERVING = 2
    SERVING_ON_CARD = 3  # a compiled step, for which the host only waits


class Heartbeat(ctypes.Structure):
    _fields_ = (
        # The engine writes these. The last three outlast it.
        ("beats", ctypes.c_uint64),
        ("phase", ctypes.c_uint8),
        ("was_ready", ctypes.c_bool),
        ("model_sha", ctypes.c_char * 65),
        ("error", ctypes.c_char * _MAX_ERROR_BYTES),  # why the start failed, if a rank could tell
        # The launcher writes these.
        ("is_stalled", ctypes.c_bool),
        ("deaths", ctypes.c_uint32),  # a host that vanishes closes no connection
        ("address", ctypes.c_char * 4096),  # a gRPC target; empty while the engine has no place
        ("secret", ctypes.c_char * 64),  # what callers must present; empty if the address is a private socket
    )

    def beat(self, phase: Phase) -> None:
        """Records that the engine has made progress, and which phase comes next."""
        self.phase = phase
        self.beats += 1

    def report_error(self, message: str) -> None:
        self.error = message.encode(errors="replace")[:_MAX_ERROR_BYTES]


def create_heartbeat() -> int:
    """Returns the descriptor of a new heartbeat. It has no name, so it ends with its last holder."""
    descriptor = os.memfd_create("tgi-heartbeat")
    os.ftruncate(descriptor, ctypes.sizeof(Heartbeat))
    return descriptor


def open_heartbeat(descriptor: int) -> Heartbeat:
    return Heartbeat.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(Heartbeat)))
