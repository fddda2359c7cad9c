"""What the Dockerfile says, for tests that cannot build it."""

import json
import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]


def stages():
    """Each target's instructions, as (keyword, rest), in the file's order."""
    text = re.sub(r"^\s*#.*\n", "", (ROOT / "Dockerfile").read_text(), flags=re.MULTILINE)
    found, current = {}, []
    for line in filter(None, text.replace("\\\n", " ").splitlines()):
        keyword, _, rest = line.partition(" ")
        if keyword == "FROM":
            current = found[rest.split()[-1]] = []
        current.append((keyword, rest))
    return found


def variables(target):
    pairs = [pair for keyword, rest in stages()[target] if keyword == "ENV" for pair in shlex.split(rest)]
    return dict(pair.split("=", 1) for pair in pairs)


def command(target, keyword):
    """Of an instruction in JSON form."""
    rest = dict(stages()[target])[keyword]
    return json.loads(rest[rest.index("[") :])
