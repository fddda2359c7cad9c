"""A stand-in for a Gaudi card and Intel's bridge, for tests. The card's tensors live on the CPU.

It keeps what makes a card hard to program: the mode is fixed when torch is imported, each new shape compiles
a recipe, an unknown operator falls back to the host, and a replayed graph runs no Python.
`gaudi.environment` puts it on a process's path, and describes the card.
"""

import functools
import json
import os

CARD = json.loads(os.environ.get("GAUDI_DOUBLE", "{}"))


@functools.cache
def autoload():
    """torch calls this as it is imported. The variables count as they were at that moment."""
    return dict(os.environ)
