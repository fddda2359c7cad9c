from habana_frameworks.torch._runtime import is_lazy

__all__ = ["is_lazy"]
