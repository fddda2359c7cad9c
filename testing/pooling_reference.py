"""Real pooling models, and the results of sentence-transformers and transformers for them."""

import functools

import numpy as np

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
E5 = "intfloat/e5-small-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

QUERY = "When was the lighthouse built?"
TEXTS = [
    "The ferry leaves at noon.",
    "The lighthouse was built in 1871, and its lamp was first lit a year later.",
    "  Où est le phare ?\n灯台はどこですか 🙂 ",
    "a",
    "Gulls sat on the roofs, and it rained a little. " * 9,
]
TOO_LONG = " ".join(f"On day {day} the keeper climbed the stairs." for day in range(80))


@functools.cache
def embedder(model_id):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(model_id), device="cpu").float()


@functools.cache
def cross_encoder(model_id):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(model_id, device="cpu").float()


def mean_states(texts, **options):
    """MINILM's embeddings before they are normalized, from transformers alone."""
    return np.stack([_run(MINILM, "AutoModel", [text], options)[0].mean(0) for text in texts])


def logits(query, texts, **options):
    """MS_MARCO's, likewise."""
    kind = "AutoModelForSequenceClassification"
    return np.array([_run(MS_MARCO, kind, [query, text], options).item() for text in texts])


def _run(model_id, kind, texts, options):
    tokenizer, model = _load(model_id, kind)
    tokenizer.truncation_side = options.get("side", "right")
    length = options.get("length")
    encoded = tokenizer(*texts, truncation=bool(length), max_length=length, return_tensors="pt")
    return model(**encoded)[0].numpy()


@functools.cache
def _load(model_id, kind):
    import transformers

    model = getattr(transformers, kind).from_pretrained(model_id).float().requires_grad_(False)
    return transformers.AutoTokenizer.from_pretrained(model_id), model


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def assert_close(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)
