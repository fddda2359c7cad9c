"""Compares HTTP routes, using the source of TGI's router because its OpenAPI document omits several."""

import re
from collections.abc import Iterator

from tgi_rebase.tgi.checkout import Checkout, Item
from tgi_server.config.config import Config
from tgi_server.entrypoints.http.endpoints import endpoints

_ROUTE = re.compile(r'\.route\(\s*"([^"]+)"\s*,\s*(?:\w+::)*(\w+)\(')
_PARAMETER = re.compile(r"\{[^}]*\}|[:*]\w+")


def read_routes(checkout: Checkout) -> Iterator[Item]:
    groups = endpoints(Config.from_settings(model_id="any")).values()
    ours = {(each.method, _PARAMETER.sub("{}", each.path)) for group in groups for each in group}
    for declared_path, verb in _ROUTE.findall(checkout.rust("router/src")):
        method, path = verb.upper(), _PARAMETER.sub("{}", declared_path)
        yield Item(f"route {method} {path}", "", None if (method, path) in ours else "not implemented")
