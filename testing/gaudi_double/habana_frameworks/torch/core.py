from habana_frameworks.torch import _runtime


def mark_step(device_str="", sync=False):
    if _runtime.is_lazy():
        _runtime.calls["mark_step"] += 1
        _runtime.launch()
