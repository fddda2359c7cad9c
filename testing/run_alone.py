"""A pytest plugin that keeps xdist's other workers waiting while a test marked `alone` runs."""

import fcntl

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "alone: is sensitive to load; the other workers wait while it runs")
    if hasattr(config, "workerinput"):
        config.pluginmanager.register(Turns(config))


class Turns:
    def __init__(self, config):
        folder = config.cache.mkdir("alone")
        self._queue, self._cores = (folder / "queue").open("w"), (folder / "cores").open("w")
        config.add_cleanup(self._queue.close)
        config.add_cleanup(self._cores.close)
        self._is_held = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if not self._is_held:
            # Without the queue, a stream of short tests could keep the cores from a waiting one for ever.
            fcntl.flock(self._queue, fcntl.LOCK_EX)
            fcntl.flock(self._cores, fcntl.LOCK_EX if _is_alone(item) else fcntl.LOCK_SH)
            fcntl.flock(self._queue, fcntl.LOCK_UN)
        try:
            return (yield)
        finally:
            self._is_held = _is_alone(item) and _is_alone(nextitem) and not item.session.shouldstop
            if not self._is_held:
                fcntl.flock(self._cores, fcntl.LOCK_UN)


def _is_alone(item):
    return item is not None and item.get_closest_marker("alone") is not None
