import base64
import io
from pathlib import Path
from urllib.parse import quote

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest

from families import VISION_FAMILIES
from references import model_copy
from tgi_server import LLM, RequestError, SamplingParams, StartupError
from vision_models import SMOLVLM, VisionReference, data_url, picture, png, save_vision_model

GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=0)
ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
LIMITS = {"dtype": "float32", "max_total_tokens": 400, "max_batch_prefill_tokens": 72, "max_batch_size": 8}
# The last two are of one size, and so have the same tokens.
SETS = [[], [picture(90, 30)], [picture(33, 70), picture(200, 3)], [picture(50, 50, 1)], [picture(50, 50, 2)]]


@pytest.fixture(scope="module", params=VISION_FAMILIES, ids=lambda family: family.name)
def folder(request, tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("vision"), request.param)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, **LIMITS, max_image_pixels=10_000, max_images=2) as opened:
        yield opened


def turn(*images, text="What is it?"):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def check(result, stock, images, count=8):
    prompt, answer, logprobs = stock.greedy(result.prompt, images, count, add_special_tokens=False)
    [output] = result.outputs
    assert (result.prompt_token_ids, output.token_ids) == (prompt, answer)
    assert [max(each.values()) for each in output.logprobs] == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parity
def test_images_of_all_sizes_in_one_batch_equal_transformers_also_from_the_prefix_cache(llm, folder):
    stock = VisionReference(folder)
    results = llm.chat([turn(*images) for images in SETS], GREEDY)
    for result, images in zip(results, SETS, strict=True):
        check(result, stock, images)
    again = llm.chat([turn(*map(png, images)) for images in SETS], GREEDY)
    for result, images in zip(again, SETS, strict=True):
        check(result, stock, images)
    # A recurrent layer rounds differently where a prompt is chunked differently.
    assert again == results or "linear_attention" in stock.model.config.text_config.layer_types
    marked = llm.generate(f"Look ![]({data_url(SETS[1][0])}) here", GREEDY)[0]
    assert marked.prompt == f"Look {stock.marker} here"
    check(marked, stock, SETS[1])
    given = [
        {"prompt": results[at].prompt, "multi_modal_data": {"image": images}}
        for at, images in ((1, SETS[1][0]), (2, SETS[2]))
    ]
    for result, images in zip(llm.generate(given, GREEDY), SETS[1:3], strict=True):
        prompt, answer, _ = stock.greedy(result.prompt, images, 8)
        assert (result.prompt_token_ids, result.outputs[0].token_ids) == (prompt, answer)


def stored(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def files_of_one_drawing():
    """Black and grey on white, and the ways to store that without loss."""
    levels = np.random.default_rng(0).choice(np.array([0, 102, 255], np.uint8), (24, 40))
    grey, black = PIL.Image.fromarray(levels), PIL.Image.new("L", (40, 24))
    ink = PIL.Image.fromarray(255 - levels)
    rgba, deep = PIL.Image.merge("RGBA", [black, black, black, ink]), levels.astype(np.uint16) * 257
    palette = PIL.Image.fromarray(levels // 100)
    palette.putpalette([0, 0, 0, 102, 102, 102, 0, 0, 0])
    keyed = PIL.Image.fromarray(np.where(levels == 255, 1, levels)).convert("RGB")
    (exif := PIL.Image.Exif())[274] = 6
    sideways = grey.transpose(PIL.Image.Transpose.ROTATE_90)
    return grey.convert("RGB"), {
        "RGBA": png(rgba),
        "LA": png(PIL.Image.merge("LA", [black, ink])),
        "palette": stored(palette, "PNG", transparency=2),
        "colour key": stored(keyed, "PNG", transparency=(1, 1, 1)),
        "GIF": stored(palette, "GIF", transparency=2),
        "WebP": stored(rgba, "WEBP", lossless=True),
        "16-bit": png(PIL.Image.fromarray(deep)),
        "16-bit with a key": stored(
            PIL.Image.fromarray(np.where(levels == 255, 7, deep)), "PNG", transparency=7
        ),
        "float": stored(PIL.Image.fromarray(levels / np.float32(255)), "TIFF"),
        "CMYK": stored(PIL.Image.merge("CMYK", [black, black, black, ink]), "TIFF"),
        "EXIF": stored(sideways, "PNG", exif=exif),
        "EXIF in TIFF": stored(sideways, "TIFF", exif=exif),
        "animated": stored(grey, "GIF", save_all=True, append_images=[ink]),
        "stand-in frame": stored(black, "PNG", save_all=True, default_image=True, append_images=[grey, ink]),
    }


def answers_to(llm, images):
    results = {name: llm.chat(turn(image), ONE_TOKEN)[0].outputs[0] for name, image in images.items()}
    return {name: [*each.token_ids, *each.logprobs[0].values()] for name, each in results.items()}


def test_the_model_sees_what_a_person_sees_however_the_image_is_stored(llm, tmp_path):
    seen, files = files_of_one_drawing()
    (tmp_path / "a.png").write_bytes(files["RGBA"])
    images = {"seen": seen, "path": tmp_path / "a.png", **files}
    opened = {f"PIL {name}": PIL.Image.open(io.BytesIO(file)) for name, file in files.items()}
    opened["PIL stand-in frame"].seek(1)
    answers = answers_to(llm, images | opened | {"black": PIL.Image.new("RGB", seen.size)})
    wanted = pytest.approx(answers["seen"], abs=1e-4)
    assert [name for name, answer in answers.items() if answer != wanted] == ["black"]


def test_and_however_its_data_url_is_written(llm):
    file = stored(picture(21, 20), "JPEG") + b"\0"
    plain, head = base64.b64encode(file).decode(), "data:image/jpeg;base64,"
    assert {"+", "/", "="} <= set(plain)
    urls = {
        "URL-safe": head + base64.urlsafe_b64encode(file).decode(),
        "unpadded": head + plain.rstrip("="),
        "wrapped": head + base64.encodebytes(file).decode().replace("\n", "\r\n"),
        "percent-encoded base64": head + quote(plain, safe=""),
        "percent-encoded bytes": "data:image/jpeg," + quote(file),
    }
    answers = answers_to(llm, urls | {"file": file})
    assert [name for name in urls if answers[name] != pytest.approx(answers["file"], abs=1e-4)] == []
    with pytest.raises(RequestError, match="must be in base64"):
        llm.chat(turn(f"{head}{plain[:900]}*{plain[901:]}"), ONE_TOKEN)


@pytest.mark.release
@pytest.mark.parametrize("size", ["num_shard", "pipeline_parallel_size"])
def test_so_they_do_on_two_ranks(folder, size):
    if size == "pipeline_parallel_size" and "linear_attention" in Path(folder, "config.json").read_text():
        refusal = "--pipeline-parallel-size cannot be honoured with recurrent layers"
        with pytest.raises(StartupError, match=refusal):
            LLM(folder, **LIMITS, **{size: 2})
        return
    with LLM(folder, **LIMITS, **{size: 2}) as llm:
        check(llm.chat(turn(*SETS[2]), GREEDY)[0], VisionReference(folder), SETS[2])


@pytest.mark.parametrize(
    ("messages", "params", "message"),
    [
        (turn(picture(101, 100)), {}, "image 1 cannot be used: .* at most 10000 pixels"),
        (
            turn(picture(9, 9), png(picture(40, 40))[:-900]),
            {},
            "image 2 cannot be used: it must be a whole file",
        ),
        (turn(b"%!PS-Adobe-3.0 EPSF-3.0"), {}, "one of PNG"),
        (turn(picture(999, 1)), {}, "at most 200 times"),
        (turn(*[picture(9, 9)] * 3), {}, "at most 2 images"),
        ([{"role": "system", "content": "<image>"}, *turn(picture(9, 9))], {}, "cannot also be in the text"),
        (turn(picture(9, 9)), {"truncate_prompt_tokens": 8}, "would cut into an image"),
    ],
)
def test_a_bad_image_is_named(llm, folder, messages, params, message):
    if messages[0]["role"] == "system":
        messages = [{"role": "system", "content": VisionReference(folder).image_token}, *messages[1:]]
    with pytest.raises(RequestError, match=message):
        llm.chat(messages, SamplingParams(**params))


def test_the_image_token_in_a_users_text_is_text(llm, folder):
    stock = VisionReference(folder)
    image_id = stock.model.config.image_token_id
    plain, spelled = llm.chat(
        [turn(picture(9, 9), text=text) for text in ("Hi", stock.image_token)], ONE_TOKEN
    )
    assert spelled.prompt_token_ids.count(image_id) == plain.prompt_token_ids.count(image_id) > 0


@pytest.mark.release
def test_smolvlm_on_its_real_weights(tmp_path):
    folder = model_copy(SMOLVLM, tmp_path, {"preprocessor_config.json": {"size": {"longest_edge": 1024}}})
    image = PIL.Image.new("RGB", (400, 180), "white")
    PIL.ImageDraw.Draw(image).ellipse((130, 20, 270, 160), "red")
    with LLM(folder, dtype="float32", max_total_tokens=512) as llm:
        [result] = llm.chat(turn(image, text="What colour is the circle?"), GREEDY)
    stock = VisionReference(folder)
    assert result.prompt == stock.processor.apply_chat_template(
        turn(image, text="What colour is the circle?"), add_generation_prompt=True
    )
    check(result, stock, [image])
    assert "red" in result.outputs[0].text.lower()
