from habana_frameworks.torch import _runtime


def mark_step(device_str="", sync=False):
    if _runtime.is_lazy():
        _runtime.calls["mark_step"] += 1
        _runtime.launch()


def hpu_inference_set_env(model=None):
    _runtime.calls["hpu_inference_set_env"] += 1


def hpu_initialize(model=None, mark_only_scales_as_const=False, optimizer=None, args=None):
    assert _runtime.calls["hpu_inference_set_env"], "inference mode comes first"
    _runtime.calls["hpu_initialize", mark_only_scales_as_const] += 1
