"""What identifies a loaded model, so that work that began on one model is never continued on another."""

from msgspec import Struct
from msgspec.structs import replace


class ModelIdentity(Struct, frozen=True, kw_only=True):
    """Everything about a model that changes its results. Limits, the device and the paths do not.

    It is stored with jobs and batch results, so the way in which a digest is made must never change.
    """

    commit: str | None = None  # of a model from the Hub
    weights: str  # a digest of the content, as are the next two
    config: str
    tokenizer: str
    dtype: str
    quantize: str | None = None
    kv_cache_dtype: str | None = None
    adapters: dict[str, str] = {}  # the versions of those that the launch names

    def for_training(self) -> "ModelIdentity":
        """Returns the identity without the fields that training does not depend on."""
        return replace(self, kv_cache_dtype=None, adapters={})

    def changes_since(self, earlier: "ModelIdentity") -> str | None:
        """Says how this model differs from the earlier one, in words for an error, or None if it does not."""
        changes = []
        if self.commit != earlier.commit and earlier.commit is not None:
            changes.append(f"the commit was {earlier.commit} (--revision) and is {self.commit or 'unknown'}")
        else:
            for name, change in (
                ("weights", "the weights have changed"),
                ("config", "config.json, or a setting that overrides it, has changed"),
                ("tokenizer", "the tokenizer, the chat template or generation_config.json has changed"),
            ):
                if getattr(self, name) != getattr(earlier, name):
                    changes.append(change)
        for name in ("dtype", "quantize", "kv_cache_dtype"):
            if (before := getattr(earlier, name)) != (now := getattr(self, name)):
                changes.append(f"--{name.replace('_', '-')} was {before or 'unset'} and is {now or 'unset'}")
        if self.adapters != earlier.adapters:
            changes.append("an adapter of --lora-adapters has changed")
        return "; ".join(changes) or None
