"""`LoRARequest`, with which a call names an adapter that is loaded on first use."""

import asyncio
import os
from dataclasses import dataclass, replace

from tgi_server.entrypoints.llm.params import SamplingParams
from tgi_server.frontend.async_llm import AsyncLLM
from tgi_server.model.files.repository import adapter_folder
from tgi_server.protocol.adapters import AdapterFiles
from tgi_server.protocol.errors import StartupError, ValidationError


@dataclass(frozen=True)
class LoRARequest:
    """A LoRA adapter in a folder or on the Hub. After its files change, a new id reads them again."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]


class RequestedAdapters:
    """Loads the adapters of `LoRARequest`s, and keeps the `max_loras` that were used last."""

    def __init__(self) -> None:
        self._names: dict[str, None] = {}  # the least recently used first

    async def apply(
        self, llm: AsyncLLM, request: LoRARequest | None, params: SamplingParams
    ) -> SamplingParams:
        """Returns `params` with the adapter's id, which `trim` may remove at the caller's next `await`."""
        if request is None:
            return params
        if params.adapter_id is not None:
            raise ValidationError("`lora_request` and `adapter_id` cannot go together: give one")
        if not (llm.config.lora.enable_lora or llm.config.lora.adapter_dir):
            raise ValidationError("`lora_request` needs room for adapters: give `LLM` `enable_lora=True`")
        # The whole request is the name, so that it never replaces another adapter.
        if (name := repr(request)) not in llm.adapters.names:
            try:
                folder = await asyncio.to_thread(
                    adapter_folder, llm.config, os.fspath(request.lora_path), None
                )
                await llm.adapters.load(name, await asyncio.to_thread(AdapterFiles.read, folder))
            except (ValidationError, StartupError) as error:
                cause = str(error).replace("--lora-adapters", "`lora_path`")
                raise ValidationError(f"the adapter {request.lora_name!r} cannot be used: {cause}") from None
        self._names[name] = self._names.pop(name, None)
        return replace(params, adapter_id=name)

    async def trim(self, llm: AsyncLLM) -> None:
        """Forgets the adapters beyond the limit. A request that still runs on one keeps it loaded."""
        for name in list(self._names)[: -llm.config.lora.max_loras]:
            del self._names[name], llm.adapters.names[name]
        await llm.adapters.free_unused()
