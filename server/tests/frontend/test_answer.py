import pytest

from sample_tokenizers import SMOLLM, ours
from tgi_server.frontend.output_processor import OutputProcessor
from tgi_server.frontend.validation import ValidRequest
from tgi_server.protocol.messages import Output, Request, ScoredToken


def start(prompt="Monday,", **text_side):
    request = Request(id=1, prompt_ids=tuple(ours(SMOLLM).encode(prompt)), max_new_tokens=50)
    return OutputProcessor(ours(SMOLLM), ValidRequest(request=request, **text_side))


def answer_with(text, finish_reason="length", **text_side):
    answer, ids = start(**text_side), ours(SMOLLM).encode(text)
    for count, token_id in enumerate(ids, start=1):
        reason = finish_reason if count == len(ids) else None
        if answer.push(
            Output(request_id=1, token=ScoredToken(token_id, -1.0), finish_reason=reason)
        ).finish_reason:
            break
    return answer


@pytest.mark.parametrize(
    ("stop", "stop_mode", "text", "finish_reason", "tokens"),
    [
        ("ursd", "exclude", " Tuesday, Th", "stop_sequence", 3),
        ("ursd", "whole_token", " Tuesday, Thursday", "stop_sequence", 3),
        ("ursd", "include", " Tuesday, Thursd", "stop_sequence", 3),
        ("day, Thu", "exclude", " Tues", "stop_sequence", 3),
        ("Friday", "exclude", " Tuesday, Thursday, ", "stop_sequence", 5),
        ("Friday", "whole_token", " Tuesday, Thursday, Friday", "length", 5),
        ("Friday night", "exclude", " Tuesday, Thursday, Friday", "length", 5),
        ("Monday, Tue", "exclude", " Tuesday, Thursday, Friday", "length", 5),
    ],
)
def test_stop_strings(stop, stop_mode, text, finish_reason, tokens):
    answer = answer_with(" Tuesday, Thursday, Friday", stop=(stop,), stop_mode=stop_mode)
    assert (answer.text, answer.finish_reason, len(answer.tokens)) == (text, finish_reason, tokens)


def test_the_end_token_counts_and_adds_no_text():
    answer = answer_with(" yes<|im_end|>", "eos_token", stop=("yes sir",))
    assert (answer.text, answer.finish_reason, len(answer.tokens)) == (" yes", "eos_token", 2)


def test_a_special_token_can_be_a_stop_string():
    answer = answer_with(" yes<|im_start|> no", stop=("<|im_start|>",))
    assert (answer.text, answer.finish_reason) == (" yes", "stop_sequence")


def test_a_request_that_only_reads_its_prompt_gives_scores_and_no_token():
    answer = start("Monday, Tuesday")
    scores = tuple(ScoredToken(token_id, -2.0) for token_id in answer.valid.request.prompt_ids[1:])
    answer.push(Output(request_id=1, finish_reason="length", prompt_scores=scores))
    assert (answer.text, answer.finish_reason, answer.tokens) == ("", "length", [])
    assert [token.text for token in answer.prompt_tokens()] == ["Monday", ",", " Tuesday"]
    assert [token.score for token in answer.prompt_tokens()] == [None, *scores]
