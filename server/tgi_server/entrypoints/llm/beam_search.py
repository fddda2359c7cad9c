"""The arguments and the results of `LLM.beam_search`, which follow vLLM's."""

from collections.abc import Callable
from dataclasses import dataclass

from tgi_server.entrypoints.llm.params import SamplingParams
from tgi_server.entrypoints.llm.results import RequestOutput


@dataclass
class BeamSearchParams:
    """How to search for the likeliest answers."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False

    def sampling_params(self) -> SamplingParams:
        return SamplingParams(
            use_beam_search=True,
            n=self.beam_width,
            max_tokens=self.max_tokens,
            ignore_eos=self.ignore_eos,
            temperature=self.temperature,
            length_penalty=self.length_penalty,
            include_stop_str_in_output=self.include_stop_str_in_output,
        )


@dataclass(frozen=True)
class BeamSearchSequence:
    """One beam. Its tokens and its text start with the prompt."""

    tokens: list[int]
    text: str
    cum_logprob: float
    finish_reason: str
    error: str | None


@dataclass(frozen=True)
class BeamSearchOutput:
    """A prompt's beams, the best first."""

    sequences: list[BeamSearchSequence]


def beam_search_output(result: RequestOutput, decode: Callable[[list[int]], str]) -> BeamSearchOutput:
    sequences = []
    for beam in result.outputs:
        tokens = result.prompt_token_ids + beam.token_ids
        sequences.append(
            BeamSearchSequence(
                tokens, decode(tokens), beam.cumulative_logprob, beam.finish_reason, beam.error
            )
        )
    return BeamSearchOutput(sequences)
