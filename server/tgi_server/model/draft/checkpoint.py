"""What the three kinds of draft have in common: their files, and tensors that are read under other names."""

import contextlib
from collections.abc import Iterator, Mapping

from torch import Tensor

from tgi_server.config.config import Config
from tgi_server.layers.quantization.weight import QuantizedWeight
from tgi_server.model.checkpoint import Checkpoint
from tgi_server.model.files.repository import VOCABULARY_FILES
from tgi_server.model.files.snapshot import matching, names_in
from tgi_server.model.files.weight_reader import WeightReader
from tgi_server.planner.specs import HeadSpec
from tgi_server.protocol.errors import StartupError


class DraftCheckpoint(Checkpoint):
    """The files of --draft-model. This base class is a whole small model."""

    head: HeadSpec | None = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.config = config  # with the draft as its model

    def token_ids(self) -> Tensor | None:
        """Returns the target's id for each of the draft's logits, or None if they have the same ids."""
        return None

    def check_tokenizer(self, target_vocabulary: Mapping[str, int]) -> None:
        """Refuses a small model that numbers its tokens otherwise. Either may have some more of them."""
        if self.head is not None:
            return
        if not matching(names_in(self.tokenizer_folder), VOCABULARY_FILES):
            raise StartupError("It has no tokenizer to compare with the served model's: add its files.")
        fewer, more = sorted((self.tokenizer().get_vocab(), target_vocabulary), key=len)
        if differing := sum(more.get(token) != token_id for token, token_id in fewer.items()):
            raise StartupError(
                f"Its tokenizer is not the served model's, as {differing} of {len(fewer)} tokens differ: "
                "name a model of the same family."
            )


@contextlib.contextmanager
def draft_errors(config: Config) -> Iterator[None]:
    """Makes an error say that it is about the draft, and not about the served model."""
    try:
        yield
    except StartupError as error:
        text = str(error).replace("--model-id", "--draft-model").replace("--quantize", "--draft-quantize")
        raise type(error)(f"--draft-model {config.scheduler.draft_model} cannot be used. {text}") from None


class RenamedReader(WeightReader):
    """Some tensors of other readers, under the names that a head's model has for them."""

    def __init__(self, sources: Mapping[str, tuple[WeightReader, str]]) -> None:
        super().__init__([])
        self._sources = sources

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def is_packed(self, name: str) -> bool:
        reader, stored = self._sources[name]
        return reader.is_packed(stored)

    def read_codes(self, name: str, expert: int | None, is_transposed: bool) -> QuantizedWeight | None:
        reader, stored = self._sources[name]
        return reader.read_codes(stored, expert, is_transposed)

    def shape(self, name: str) -> tuple[int, ...]:
        reader, stored = self._sources[name]
        return reader.shape(stored)

    def read(self, name: str, index: tuple[slice, ...] = (slice(None),)) -> Tensor:
        reader, stored = self._sources[name]
        return reader.read(stored, index)


def renamed(reader: WeightReader, prefixes: Mapping[str, str | None]) -> dict[str, tuple[WeightReader, str]]:
    """Replaces the first of the prefixes that a tensor has. It is left out if that is none, or gives None."""
    sources = {}
    for name in reader:
        old = next((prefix for prefix in prefixes if name.startswith(prefix)), None)
        if old is not None and (new := prefixes[old]) is not None:
            sources[new + name.removeprefix(old)] = reader, name
    return sources


def target_weight(reader: WeightReader, module: str, name: str) -> dict[str, tuple[WeightReader, str]]:
    """Finds the target's embedding or LM head, whatever its prefix in the checkpoint, and calls it `name`."""
    ending = f".{module.rpartition('.')[2]}.weight"
    found = sorted((each for each in reader if f".{each}".endswith(ending)), key=len)
    return {name: (reader, found[0])} if found else {}
