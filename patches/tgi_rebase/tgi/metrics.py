"""Compares Prometheus metrics and their label values, using the calls in TGI that record them."""

import re
from collections.abc import Iterator

from tgi_rebase.tgi.checkout import Checkout, Item
from tgi_server.frontend.metrics import Metrics, RouterState

_RECORDING = re.compile(r'\b(counter|gauge|histogram)!\(\s*"(\w+)"([^)]*)')
_LABEL = re.compile(r'"(\w+)"\s*=>\s*"([^"]*)"')


def read_metrics(checkout: Checkout) -> Iterator[Item]:
    ours = Metrics(lambda: RouterState(False, 0, 1, 0)).render().decode()
    kinds = dict(re.findall(r"^# TYPE (\w+) (\w+)$", ours, re.MULTILINE))
    for kind, name, labels in _RECORDING.findall(checkout.rust("router/src") + checkout.rust("backends/v3")):
        gap = (
            None
            if kinds.get(name) == kind
            else f"ours is a {kinds[name]}"
            if name in kinds
            else "not exported"
        )
        yield Item(f"metric {name}", kind, gap)
        for label in (f'{key}="{value}"' for key, value in _LABEL.findall(labels)):
            is_ours = re.search(rf"^{name}(_count)?\{{{re.escape(label)}\}}", ours, re.MULTILINE)
            yield Item(f"metric {name}{{{label}}}", kind, None if is_ours else "the label is not exported")
