import pytest
import torch
import transformers

from references import TEXT
from tgi_server import LLM, RequestError, StartupError

SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
ANSWERS = {"When was the lighthouse built?": "1871", "How many loaves did the baker carry?": "48"}


@pytest.fixture(scope="module")
def llm():
    with LLM(SQUAD, dtype="float32") as opened:
        yield opened


def test_spans_and_scores_equal_transformers_on_unpadded_input(llm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SQUAD)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(SQUAD).eval()
    questions = [*ANSWERS, "Who lost her keys?", "What does the ferry bring?", "Who mended nets?"]
    contexts = [TEXT] * 4 + [TEXT[:70]]
    for question, context, span in zip(questions, contexts, llm.answer(questions, contexts), strict=True):
        encoded = tokenizer(question, context, return_tensors="pt")
        inside = [at for at, part in enumerate(encoded.sequence_ids()) if part == 1]
        with torch.no_grad():
            output = model(encoded["input_ids"])
        starts, ends = (
            each[0, [0, *inside]].softmax(0)[1:] for each in (output.start_logits, output.end_logits)
        )
        pairs = ((first, last) for first in range(len(inside)) for last in range(first, len(inside))[:15])
        first, last = max(pairs, key=lambda pair: starts[pair[0]] * ends[pair[1]])
        assert span.score == pytest.approx((starts[first] * ends[last]).item(), abs=1e-4)
        assert (
            span.text
            == context[encoded.token_to_chars(inside[first]).start : encoded.token_to_chars(inside[last]).end]
        )
        assert span.text == context[span.start : span.end] == ANSWERS.get(question, span.text)


def test_an_answer_is_found_beyond_the_first_window(llm):
    context = "Gulls sat on the roofs, and it rained a little. " * 50 + TEXT
    [span] = llm.answer("When was the lighthouse built?", context)
    assert (span.text, span.start) == ("1871", context.index("1871"))


def test_what_it_cannot_do_is_named(llm):
    with pytest.raises(RequestError, match="Question 1: `context` cannot be empty"):
        llm.answer("Who?", ["Ann.", " "])
    with pytest.raises(RequestError, match="only `answer`"):
        llm.generate("Who?")
    with pytest.raises(StartupError, match="--speculate cannot be honoured"):
        LLM(SQUAD, speculate=2)
