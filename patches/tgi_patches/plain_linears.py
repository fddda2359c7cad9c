"""Falcon's linear layers as torch's own, so that they can be packed, quantized and adapted."""

from torch import nn

from tgi_patches.patch import Example, Patch, Target, parts_named

_TARGETS = (Target.of("falcon", "FalconLinear"),)

PATCH = Patch(
    targets=_TARGETS,
    reason="a subclass of nn.Linear could compute anything, and so is left unpacked",
    releases=">=4.55",
    can_go_when="Falcon uses nn.Linear",
    find=lambda model, _: parts_named(model, _TARGETS),
    apply=lambda model, layer, setting, edits: edits.set(layer, "__class__", nn.Linear),
    examples=(Example("falcon", {"bias": True}),),
    is_needed=lambda model: any(type(part).__base__ is nn.Linear for part in model.modules()),
    only_for_speed=True,
)
