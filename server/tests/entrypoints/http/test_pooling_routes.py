"""The routes of embeddings and reranking, on real models and through the real clients."""

import functools

import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient

from in_process_server import serve_real_model
from pooling_reference import (
    MINILM,
    MS_MARCO,
    QUERY,
    TEXTS,
    TOO_LONG,
    assert_close,
    cross_encoder,
    embedder,
    logits,
    mean_states,
    sigmoid,
    unit,
)
from tgi_server.config.logs import _Formatter
from tgi_server.entrypoints.http.pooling.endpoints import ENDPOINTS
from tgi_server.entrypoints.http.pooling.shared import MAX_INPUTS

FLAGS = "--dtype", "float32", "--execution", "eager", "--warmup", "off"
states = functools.cache(lambda: mean_states(TEXTS))
pair_logits = functools.cache(lambda: logits(QUERY, TEXTS))


@pytest.fixture(scope="module")
def pooler():
    with serve_real_model(MINILM, "--reranker-model", MS_MARCO, *FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def embed(pooler):
    with openai.OpenAI(base_url=f"{pooler.url}/v1", api_key="unused", max_retries=0) as client:
        yield functools.partial(client.embeddings.create, model="any")


def vectors(reply):
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return [each.embedding for each in reply.data]


def post(server, path, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def assert_ranked(results, field, expected):
    assert [each["index"] for each in results] == np.argsort(-expected)[: len(results)].tolist()
    assert_close([each[field] for each in results], [expected[each["index"]] for each in results])


def test_openai_embeddings_are_the_same_alone_and_together_in_either_format(embed):
    expected = unit(states())
    assert_close(vectors(embed(input=TEXTS)), expected)  # the client asks for base64
    assert_close([vectors(embed(input=text, encoding_format="float"))[0] for text in TEXTS], expected)


def test_dimensions_are_cut_before_they_are_normalized(pooler, embed):
    assert_close(vectors(embed(input=TEXTS, dimensions=7)), unit(states()[:, :7]))
    assert_close(post(pooler, "/embed", inputs=TEXTS, dimensions=7, normalize=False), states()[:, :7])


def test_the_models_own_token_ids_stand_for_their_text(pooler, embed):
    ids = [token["id"] for token in post(pooler, "/tokenize", inputs=TEXTS[0])]
    reply = embed(input=[ids, ids])
    assert (reply.model, reply.usage.prompt_tokens) == (MINILM, 2 * len(ids))
    assert_close(vectors(reply) + vectors(embed(input=ids)), unit(states()[[0, 0, 0]]))


def test_a_long_text_is_cut_only_when_that_is_asked(pooler, embed):
    with pytest.raises(openai.BadRequestError, match=r"`input\[1\]` must have at most 256 tokens") as refusal:
        embed(input=["a", TOO_LONG])
    assert refusal.value.code == "context_length_exceeded"
    cut = embed(input=TOO_LONG, extra_body={"truncate_prompt_tokens": 20})
    assert_close(vectors(cut), unit(mean_states([TOO_LONG], length=20)))
    client = InferenceClient(f"{pooler.url}/embed")
    ending = client.feature_extraction(TOO_LONG, truncate=True, truncation_direction="left")
    assert_close(ending, unit(mean_states([TOO_LONG], length=256, side="left")))


def test_the_root_embeds_for_the_hubs_client(pooler):
    assert_close(InferenceClient(pooler.url).feature_extraction(TEXTS), unit(states()))


def test_tei_reranking_gives_sigmoids_or_logits(pooler):
    assert_ranked(post(pooler, "/rerank", query=QUERY, texts=TEXTS), "score", sigmoid(pair_logits()))
    raw = post(pooler, "/rerank", query=QUERY, texts=TEXTS, raw_scores=True, return_text=True)
    assert_ranked(raw, "score", pair_logits())
    assert [each["text"] for each in raw] == [TEXTS[each["index"]] for each in raw]


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank"])
def test_cohere_reranking_takes_texts_and_objects(pooler, path):
    documents = [TEXTS[0], {"text": TEXTS[1], "url": "/1"}, *TEXTS[2:]]
    results = post(pooler, path, query=QUERY, documents=documents, top_n=2)["results"]
    assert_ranked(results, "relevance_score", sigmoid(pair_logits()))
    assert (len(results), results[0]["document"]) == (2, documents[1])


def test_max_tokens_per_doc_cuts_only_the_documents(pooler):
    body = {"query": QUERY, "max_tokens_per_doc": 3, "use_activation": False, "return_documents": False}
    [result] = post(pooler, "/v2/rerank", documents=[TOO_LONG], **body)["results"]
    assert result == {"index": 0, "relevance_score": pytest.approx(logits(QUERY, ["On day 0"])[0], abs=1e-4)}


def test_score_follows_the_checkpoint_whose_activation_is_off(pooler):
    data = post(pooler, "/score", text_1=QUERY, text_2=TEXTS)["data"]
    assert_close([each["score"] for each in data], pair_logits())


def test_a_request_with_more_inputs_than_slots_counts_once_and_keeps_its_order(pooler, embed, monkeypatch):
    monkeypatch.setattr("tgi_server.frontend.pooling.call._INPUTS_IN_FLIGHT", 50)

    def counts():
        return np.array(
            [pooler.metric("tgi_request_success"), pooler.metric("tgi_pooling_inputs_total", task="embed")]
        )

    alone, before = np.array(vectors(embed(input=["a", "b c"]))), counts()
    assert_close(vectors(embed(input=["a", "b c"] * 65)), alone[[0, 1] * 65])
    assert (counts() - before).tolist() == [1, 130]
    assert pooler.metric("tgi_load") < 1


def test_the_log_has_the_model_and_the_tokens_and_no_text(pooler, caplog):
    def lines():
        records = (each for each in caplog.records if each.getMessage() == "Request")
        return [line for line in map(_Formatter(json_output=False).format, records) if "=mine" in line]

    pooler.http.post("/embed", json={"inputs": "a secret"}, headers={"x-request-id": "mine"})
    pooler.wait_until(lines)
    assert f"model={MINILM} status=200 prompt_tokens=4 queue_ms=" in lines()[0]
    assert "secret" not in pooler.log() + lines()[0]


def test_both_models_are_listed(pooler):
    listed = pooler.http.get("/v1/models").json()["data"]
    assert [(each["id"], each["max_model_len"]) for each in listed] == [(MINILM, 256), (MS_MARCO, 512)]
    info = pooler.http.get("/info").json()
    assert info["model_pipeline_tag"] == "feature-extraction"
    assert info["pooling_models"]["embed"]["dimensions"] == 384


def test_the_documents_examples_work(pooler):
    for endpoint in ENDPOINTS:
        for body in endpoint.examples.values():
            post(pooler, endpoint.path, **body)


RERANK = {"query": "a", "documents": ["b"]}


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/embeddings", {"input": []}, 400, "`input` cannot be empty"),
        ("/v1/embeddings", {"input": [""] * (MAX_INPUTS + 1)}, 422, f"at most {MAX_INPUTS} items"),
        ("/v1/embeddings", {"input": ["a", 1]}, 422, "a list of token ids"),
        ("/v1/embeddings", {"input": [[9906, 1917]]}, 422, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": [101, 2**70, 102]}, 422, "token ids from 0 to 30521"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, 422, "<= 384"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, 422, ">= 1"),
        ("/v1/embeddings", {"input": "a", "truncate": True}, 422, "send `truncate_prompt_tokens`"),
        ("/v1/embeddings", {"input": "a", "input_type": "query"}, 422, "send `prompt_name`"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, 422, "embed_dtype"),
        ("/v1/embeddings", {"input": "a", "priority": 2**63}, 422, "`priority` must be"),
        ("/v1/embeddings", {"input": "a", "model": MS_MARCO}, 404, f"must be {MINILM}"),
        ("/embed", {"inputs": TOO_LONG}, 422, "set `truncate` to true"),
        ("/embed", {"inputs": "a", "truncate_prompt_tokens": 8}, 422, "send `truncate`"),
        ("/rerank", {"query": "a", "texts": []}, 400, "`texts` cannot be empty"),
        ("/rerank", {"query": "a", "texts": ["b", TOO_LONG]}, 422, "`texts[1]` with the query"),
        ("/v1/rerank", RERANK | {"documents": [{"title": "b"}]}, 422, "`rank_fields`"),
        ("/v1/rerank", RERANK | {"max_chunks_per_doc": 2}, 422, "`max_tokens_per_doc`"),
        ("/v1/rerank", RERANK | {"top_n": -1}, 422, "top_n"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, 422, "of one length"),
        ("/score", {"text_1": "a"}, 422, "`text_2`"),
        ("/generate", {"inputs": "a"}, 422, "generates no text"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, 422, "generates no text"),
    ],
)
def test_a_refusal_names_its_cause(pooler, path, body, status, message):
    reply = pooler.http.post(path, json=body)
    assert (reply.status_code, message in reply.text) == (status, True), reply.text
    assert pooler.metric("tgi_load") == 0


def test_a_server_that_only_generates_names_the_flag(server):
    assert "--embedding-model" in server.http.post("/v1/embeddings", json={"input": "a"}).text
    assert "--reranker-model" in server.http.post("/v1/rerank", json=RERANK).text


@pytest.mark.release
def test_langchain_embeds_a_thousand_texts_as_sentence_transformers_does(pooler):
    from langchain_openai import OpenAIEmbeddings

    client = OpenAIEmbeddings(base_url=f"{pooler.url}/v1", api_key="unused", check_embedding_ctx_length=False)
    texts = [f"{TEXTS[number % 4]} {number}" for number in range(1000)]
    assert_close(client.embed_documents(texts), embedder(MINILM).encode(texts))


@pytest.mark.release
@pytest.mark.parametrize("kind", ["Client", "ClientV2"])
def test_coheres_clients_rerank_as_sentence_transformers_does(pooler, kind):
    import cohere

    client = getattr(cohere, kind)("unused", base_url=pooler.url)
    reply = client.rerank(model=MS_MARCO, query=QUERY, documents=TEXTS, top_n=3)
    expected = sigmoid(cross_encoder(MS_MARCO).predict([(QUERY, text) for text in TEXTS]))
    assert_ranked([each.dict() for each in reply.results], "relevance_score", expected)
