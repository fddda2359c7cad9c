"""Implements `make rebase TGI=PATH`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tgi_rebase import RebaseError
from tgi_rebase.tgi.checkout import Checkout, Item
from tgi_rebase.tgi.fields import read_fields
from tgi_rebase.tgi.flags import read_flags
from tgi_rebase.tgi.metrics import read_metrics
from tgi_rebase.tgi.routes import read_routes
from tgi_rebase.tgi.shard import read_shard_protocol
from tgi_rebase.tgi.waivers import waiver

# This file holds the name and form of every item in the last accepted release.
RECORD = Path(__file__).with_name("record.json")
_READERS = (read_routes, read_fields, read_flags, read_metrics, read_shard_protocol)


class Line(NamedTuple):
    """One line of the report."""

    change: str  # added, changed, removed or unchanged
    name: str
    detail: str
    status: str  # supported, waived or UNSUPPORTED; empty for a removal, which this server never follows
    reason: str


def read_interface(root: Path) -> dict[str, Item]:
    items: dict[str, Item] = {}
    for reader in _READERS:
        found = list(reader(Checkout(root)))
        # An empty result would be mistaken for a fully supported release.
        if not found:
            raise RebaseError(f"{reader.__module__} finds nothing in {root}: update it for the new source.")
        for item in found:
            if item.name not in items or item.gap:
                items[item.name] = item
    return items


def compare(items: Mapping[str, Item], record: Mapping[str, str]) -> list[Line]:
    """Returns a report line for every item, except those that are both unchanged and supported."""
    lines = []
    for name, (_, form, gap) in sorted(items.items()):
        change = "added" if name not in record else "unchanged" if record[name] == form else "changed"
        detail = f"{record[name]} => {form}" if change == "changed" else form
        if gap is not None:
            reason = waiver(name, form)
            lines.append(Line(change, name, detail, "waived" if reason else "UNSUPPORTED", reason or gap))
        elif change != "unchanged":
            lines.append(Line(change, name, detail, "supported", ""))
    removed = sorted(record.keys() - items.keys())
    return lines + [Line("removed", name, record[name], "", "") for name in removed]


def rebase_tgi(root: Path, *, accept: bool) -> bool:
    """Prints the report for a TGI checkout, and returns whether every item is supported or waived."""
    items = read_interface(root)
    lines = compare(items, json.loads(RECORD.read_bytes()))
    old_waivers = [line for line in lines if (line.change, line.status) == ("unchanged", "waived")]
    changes = [line for line in lines if line not in old_waivers]
    for title, group in (("Waived, as before", old_waivers), ("Against the recorded release", changes)):
        print(f"{title}: {len(group)}")
        for line in group:
            print(_printable(_describe(line)))
    gaps = sum(line.status == "UNSUPPORTED" for line in lines)
    if gaps:
        print(
            f"{gaps} of {len(items)} items are unsupported: implement them, or list them in tgi/waivers.py."
        )
        return False
    print(f"All {len(items)} items are supported or waived.")
    if accept:
        RECORD.write_text(json.dumps({name: items[name].form for name in sorted(items)}, indent=0) + "\n")
        print(f"Refreshed {RECORD.name}.")
    return True


def _describe(line: Line) -> str:
    text = f"  {line.change:9} {line.name}" + (f": {line.detail}" if line.detail else "")
    return f"{text}  [{': '.join(filter(None, (line.status, line.reason)))}]" if line.status else text


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
