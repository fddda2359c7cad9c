import pytest

from gaudi import run_on_card


def answer_on_the_card(model_id, execution):
    from tgi_server.config.config import Config
    from tgi_server.entrypoints.llm.question_answering import Questions
    from tgi_server.protocol.question_answering import best_span, windows_of

    config = Config.from_settings(
        model_id=model_id, device="hpu", execution=execution, max_total_tokens=64, max_batch_size=2
    )
    encoder = Questions(config, None).encoder
    warmup_compilations, tokenizer = encoder.device.compilations(), encoder.tokenizer.backend_tokenizer
    contexts = ["It was built in 1871." + " It rained." * count for count in (0, 1, 2, 9)]
    windows = [windows_of(tokenizer, "When was it built?", context, 64)[0] for context in contexts]
    texts = [best_span(windows[at], logits, contexts[at], 15).text for at, logits in encoder.score(windows)]
    return (
        texts,
        warmup_compilations,
        encoder.device.compilations() - warmup_compilations,
        encoder.device.cpu_fallbacks(),
    )


@pytest.mark.release
@pytest.mark.parametrize("execution", ["graphs", "compile"])
def test_questions_of_any_length_compile_nothing_after_warmup(execution):
    model_id = "distilbert/distilbert-base-cased-distilled-squad"
    texts, warmup_compilations, serving_compilations, fallbacks = run_on_card(
        answer_on_the_card, model_id, execution
    )
    assert texts == ["1871"] * 4
    assert serving_compilations == 0
    assert fallbacks == 0
    assert warmup_compilations > 0
