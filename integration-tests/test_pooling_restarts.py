"""A pooling model's engine that dies, under the real launcher and router."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import launch, local_only
from pooling_reference import assert_close, embedder
from small_pooling_models import TEXTS, save_embedder, save_reranker

pytestmark = [pytest.mark.release, local_only]


def test_a_request_outlasts_its_engine_unless_the_side_model_has_changed(tmp_path):
    old, new = save_embedder(tmp_path / "old"), save_embedder(tmp_path / "new", mode="cls")
    shutil.copytree(old, served := tmp_path / "served")
    flags = "--embedding-model", str(served), "--dtype", "float32", "--execution", "eager"
    with launch(save_reranker(tmp_path / "reranker"), *flags) as server, ThreadPoolExecutor() as pool:

        def embed():
            return server.http.post("/embed", json={"inputs": TEXTS, "normalize": False})

        def embed_across_a_crash():
            (engine := server.engine()).suspend()
            received, reply = server.metric("tgi_request_count"), pool.submit(embed)
            server.wait_until(lambda: server.metric("tgi_request_count") > received)
            engine.kill()
            return reply.result()

        assert_close(embed_across_a_crash().json(), embedder(old).encode(TEXTS))
        shutil.copytree(new, served, dirs_exist_ok=True)
        assert "the model changed" in embed_across_a_crash().text
        assert "files have changed" in server.log()
        server.wait_until(server.is_ready)
        assert_close(embed().json(), embedder(new).encode(TEXTS))
