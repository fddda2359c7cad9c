"""Images over HTTP, through the real clients."""

import functools
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import openai
import pytest

import gaudi
from families import VISION_FAMILIES
from harness import launch, launch_in_process, local_only
from shard_driver import Entry, launch_shard
from vision_models import VisionReference, data_url, picture, png, save_vision_model

pytestmark = local_only

LIMITS = (
    "--dtype",
    "float32",
    "--max-total-tokens",
    "256",
    "--max-batch-size",
    "4",
    "--max-batch-prefill-tokens",
    "72",
)
IMAGES = picture(90, 30), picture(33, 70), picture(64, 64)


def chat(server, url):
    parts = [
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "text", "text": "What?"},
    ]
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    messages = [{"role": "user", "content": parts}]
    return client.chat.completions.create(model="tgi", messages=messages, temperature=0, max_tokens=6)


def check_both_forms(server, folder, images):
    stock, client = VisionReference(folder), huggingface_hub.InferenceClient(server.url)

    def generate(image):
        reply = client.text_generation(f"![]({data_url(image)})What?", max_new_tokens=6, details=True)
        return [token.id for token in reply.details.tokens]

    with ThreadPoolExecutor(len(images)) as pool:
        assert list(pool.map(generate, images)) == [
            stock.greedy(f"{stock.marker}What?", [each], 6)[1] for each in images
        ]
    prompt, answer, _ = stock.greedy(f"user: {stock.marker}What?assistant:", [images[0]], 6)
    reply = chat(server, data_url(images[0]))
    assert reply.usage.prompt_tokens == len(prompt)
    assert reply.choices[0].message.content == stock.processor.decode(answer)
    assert server.metric("tgi_compilations_total", phase="serving") == 0


def test_tgis_and_openais_forms_equal_transformers_and_a_private_url_is_refused(tmp_path):
    folder = save_vision_model(tmp_path, VISION_FAMILIES[0])
    IMAGES[0].save(tmp_path / "a.png")
    mock = http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    )
    threading.Thread(target=mock.serve_forever, daemon=True).start()
    with mock, launch_in_process(folder, *LIMITS, "--image-dir", folder) as server:
        check_both_forms(server, folder, IMAGES)
        assert chat(server, "file:a.png").choices == chat(server, data_url(IMAGES[0])).choices
        for url, cause in (
            (f"http://127.0.0.1:{mock.server_port}/a.png", "is private"),
            ("file:config.json", "one of PNG"),
        ):
            with pytest.raises(openai.APIStatusError, match=cause) as refusal:
                chat(server, url)
            assert refusal.value.status_code < 500
        mock.shutdown()


@pytest.mark.release
@pytest.mark.parametrize("execution", ["graphs", "compile"])
@pytest.mark.parametrize("family", VISION_FAMILIES, ids=lambda family: family.name)
def test_on_a_card_no_image_compiles_anything_or_needs_an_operator_that_it_lacks(tmp_path, family, execution):
    folder = save_vision_model(tmp_path, family)
    flags = "--execution", execution, "--minimal-buckets", "--warmup", "full"
    with launch(folder, *LIMITS, *flags, env=gaudi.environment()) as server:
        check_both_forms(server, folder, IMAGES)
        assert server.metric("tgi_cpu_fallbacks_total") == 0


@pytest.mark.release
def test_the_shard_serves_the_images_that_tgis_routers_send(tmp_path):
    folder = save_vision_model(tmp_path, VISION_FAMILIES[0])
    # These are of one size, so only their content keeps their cache blocks apart.
    stock, images = VisionReference(folder), [picture(50, 50, 1), picture(50, 50, 2)]
    wanted = [stock.greedy("<image>What?", [each], 6)[1] for each in images]
    with launch_shard(folder, *LIMITS, "--execution", "eager") as shard:
        current, old = shard.router("3.3"), shard.router("gaudi")
        for image, ids in zip(images, wanted, strict=True):
            chunks = [{"image": {"data": png(image), "mimetype": "image/png"}}, {"text": "What?"}]
            [in_chunks] = current.run(Entry("", 6, extra={"input_chunks": {"chunks": chunks}}))
            [in_text] = old.run(Entry(f"![]({data_url(image)})What?", 6))
            assert in_chunks.ids == in_text.ids == ids
        [bad] = current.run(Entry("", 6, extra={"input_chunks": {"chunks": [{"image": {"data": b"GIF"}}]}}))
        assert "image 1 cannot be used" in bad.error
