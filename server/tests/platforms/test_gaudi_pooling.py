"""On the stand-in for a card, pooling models use its operators only, and compile nothing after warmup."""

import numpy as np
import pytest

from gaudi import run_on_card

SENTENCES = ["It was built in 1871." + " It rained." * count for count in (0, 1, 2, 2, 2, 9, 12)]
PUBLISHED = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-cased-distilled-squad",
]


def serve(model_id, texts, settings):
    """Returns each text's result, alone and with the others, and then the engine's counters."""
    from tgi_server.config.config import Config
    from tgi_server.platforms.selection import prepare_device

    settings |= {"dtype": "float32", "max_input_tokens": 64, "max_batch_size": 2}
    prepare_device(Config.from_settings(model_id=model_id, **settings))
    from small_models import run
    from small_pooling_models import open_pooling_engine, pooling_requests

    engine = open_pooling_engine(model_id, **settings)
    while not engine.status().ready:
        engine.warmup.warm_next()
    requests = pooling_requests(engine, *engine.info.pooling, texts)
    outputs = [output for each in requests for output in run(engine, each)] + run(engine, *requests)
    results, status = (
        np.frombuffer(b"".join(output.pooled for [output] in outputs), np.float32),
        engine.status(),
    )
    return results.tolist(), status.warmup_compilations, status.serving_compilations, status.cpu_fallbacks


def check(model_id, texts, execution):
    on_card = {"device": "hpu", "execution": execution}
    results, warmup_compilations, serving_compilations, fallbacks = run_on_card(
        serve, model_id, texts, on_card
    )
    assert (serving_compilations, fallbacks) == (0, 0)
    assert warmup_compilations > 0
    np.testing.assert_allclose(results, serve(model_id, texts, {"device": "cpu"})[0], atol=1e-4)


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("xlm-roberta", ("cls", "max", "weightedmean")),
        pytest.param("qwen3", "lasttoken", marks=pytest.mark.release),
    ],
)
def test_a_small_embedder(tmp_path, family, mode):
    from small_pooling_models import TEXTS, save_embedder

    check(save_embedder(tmp_path, family, mode), TEXTS[:-1], "graphs")


@pytest.mark.release
@pytest.mark.parametrize("execution", ["graphs", "compile"])
@pytest.mark.parametrize("model_id", PUBLISHED)
def test_a_published_model(model_id, execution):
    check(model_id, SENTENCES, execution)
