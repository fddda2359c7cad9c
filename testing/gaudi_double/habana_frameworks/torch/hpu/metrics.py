from habana_frameworks.torch import _runtime


class Metric:
    def stats(self):
        return [("TotalNumber", _runtime.totals[self._name])]


def metric_global(name):
    assert name in ("graph_compilation", "cpu_fallback")
    metric = Metric()
    metric._name = name
    return metric
