"""Replaces Falcon's linear layers with nn.Linear, so that packing, quantization and LoRA apply to them."""

from torch import nn

from tgi_patches.patch import Example, Patch, Target, find_target_modules

_TARGETS = (Target.of("falcon", "FalconLinear"),)

PATCH = Patch(
    targets=_TARGETS,
    reason="a subclass of nn.Linear could compute anything, and so is left unpacked",
    releases=">=4.55",
    remove_when="Falcon uses nn.Linear",
    find=lambda model, _: find_target_modules(model, _TARGETS),
    apply=lambda model, layer, context, edits: edits.set(layer, "__class__", nn.Linear),
    examples=(Example("falcon", {"bias": True}),),
    is_needed=lambda model: any(type(module).__base__ is nn.Linear for module in model.modules()),
    is_optimization=True,
)
