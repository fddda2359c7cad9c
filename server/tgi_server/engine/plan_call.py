"""Lets whoever has started an engine in another process see its plan."""

import json

from tgi_server.engine.plugin import Plugin, RemoteCalls
from tgi_server.planner.planner import Plan
from tgi_server.planner.report import as_json

GET_PLAN = "plan"


class PlanCall(Plugin):
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def remote_calls(self) -> RemoteCalls:
        return {GET_PLAN: lambda _: json.dumps(as_json(self._plan), indent=1).encode()}
