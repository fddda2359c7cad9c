"""Runs things on a card, or on the stand-in for a Gaudi card. Either needs a process of its own."""

import functools
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

TESTING = Path(__file__).parent
TESTS = TESTING.parent / "server" / "tests"
DOUBLE = TESTING / "gaudi_double"


def environment(**card):
    """Gives a process the card: name, count, memory, driver, faults, init_error or import_error."""
    path = [str(DOUBLE), str(TESTING), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "PYTHONPATH": os.pathsep.join(path),
        "PATH": os.pathsep.join([str(DOUBLE / "bin"), os.environ["PATH"]]),
        "GAUDI_DOUBLE": json.dumps(card),
        "GAUDI_DOUBLE_COUNT": str(card.get("count", 1)),
        "GAUDI_DOUBLE_DRIVER": card.get("driver", "1.24.1-0a1b2c3"),
    }


def run_on_card(function, *arguments, variables=None, **card):
    """Calls a function in a new process that has the stand-in, which `card` describes."""
    return run_in_process(function, *arguments, variables=environment(**card) | (variables or {}))


def run_in_process(function, *arguments, variables):
    """Calls a module-level function in a new process, and returns its result, as JSON.

    That process sets the mode, by `variables` or by opening the device, before the function's module may
    import torch.
    """
    module = Path(inspect.getfile(function))
    folders = [str(module.parent), str(TESTING), *map(str, (TESTS, TESTS / "worker"))]
    program = (
        "from tgi_server.utils.garbage_collector import collect_rarely; collect_rarely(); "
        f"import json, sys; sys.path += {folders!r}; from {module.stem} import {function.__name__} as call; "
        "print(); print(json.dumps(call(*json.load(sys.stdin))))"
    )
    run = functools.partial(subprocess.run, capture_output=True, text=True, timeout=600)
    env = os.environ | variables
    result = run([sys.executable, "-c", program], input=json.dumps(arguments), env=env)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout.splitlines()[-1])
