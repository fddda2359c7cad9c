"""A chat takes its default sampling parameters from the model's generation_config.json."""

import pytest

from in_process_server import serve
from references import SMOLLM, model_copy
from schemas.replies import body
from server_client import SMALL_LIMITS

RECOMMENDED = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.1}
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


def serve_with(tmp_path, values):
    return serve(model_copy(SMOLLM, tmp_path / "model", {"generation_config.json": values}), *SMALL_LIMITS)


def chat(server, **fields):
    request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "seed": 1, **fields}
    return body(server.http.post("/v1/chat/completions", json=request))["choices"][0]["message"]["content"]


def complete(server, **fields):
    request = {"prompt": "Hi", "max_tokens": 4, "seed": 1, **fields}
    return body(server.http.post("/v1/completions", json=request))["choices"][0]["text"]


def test_a_chat_takes_the_models_values_unless_it_has_its_own(server, tmp_path):
    with serve_with(tmp_path, RECOMMENDED) as tuned:
        assert chat(tuned) == chat(server, **RECOMMENDED) != chat(server)
        for name, value in NEUTRAL.items():
            assert chat(tuned, **{name: value}) == chat(server, **RECOMMENDED | {name: value})
        assert chat(tuned, **NEUTRAL) == chat(server)
        assert complete(tuned) == complete(server, temperature=1) != complete(server, temperature=0)


@pytest.mark.parametrize(("do_sample", "temperature"), [(False, 0), ("no", 1)])
def test_values_that_cannot_be_used_are_ignored_with_a_warning(server, tmp_path, do_sample, temperature):
    faulty = {"top_k": 2.5, "top_p": 7, "min_p": "low", "repetition_penalty": 10**30}
    with serve_with(tmp_path, faulty | {"do_sample": do_sample}) as tuned:
        assert chat(tuned) == chat(server, temperature=temperature)
        assert chat(tuned, temperature=1) == chat(server)
        assert "generation_config.json's top_p is ignored" in tuned.log()
