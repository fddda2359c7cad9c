"""Images in an engine: what is decoded, when, and for how long it is kept."""

import gc
import threading
import time
import weakref

import PIL.Image
import pytest
from msgspec.structs import replace

from families import VISION_FAMILIES
from small_models import token_ids
from tgi_server.config.config import Config
from tgi_server.executor.create_engine import create_engine
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.frontend.images import TokenizedImage
from tgi_server.frontend.options import Dialect, Options
from tgi_server.frontend.validation import Validator
from tgi_server.model.vision.families import VISION_TOWERS
from tgi_server.protocol import rpc
from tgi_server.protocol.messages import DEFAULT_TENANT, Command, Image, Request
from vision_models import VisionReference, picture, png, save_vision_model

STREAM = Request(id=0, prompt_ids=(5, 6), max_new_tokens=250, ignore_eos=True)


class Served:
    def __init__(self, folder, family):
        limits = {"max_total_tokens": 256, "max_batch_size": 8, "max_batch_prefill_tokens": 256}
        config = Config.from_settings(
            model_id=folder, dtype="float32", execution="eager", warmup="off", **limits
        )
        self.engine = create_engine(engine_config := create_engine_config(config))
        self.processor = engine_config.checkpoint.processor
        self.tower = VISION_TOWERS[family.model_type]
        self.stock = VisionReference(folder)
        self._validator = Validator.for_engine(self.engine.info, config)

    def read(self, image, tenant=DEFAULT_TENANT):
        return self.engine.executor.read_image(png(image), tenant)

    def request(self, request_id, image):
        """Its tokens come from the reference, so the engine has not seen the image yet."""
        ids = self.stock.processor(text=["<image>"], images=[[image]], add_special_tokens=False)["input_ids"]
        seen = [TokenizedImage(png(image), list(ids[0]))]
        options = Options(max_new_tokens=4)
        return self._validator.validate(request_id, "<image>What?", options, Dialect(), seen).request

    def finish(self, request_id, between_steps=lambda: None):
        outputs = []
        while not (outputs and (outputs[-1].finish_reason or outputs[-1].error)):
            if (update := self.engine.step()).step is None:
                time.sleep(0.01)
            outputs += [each for each in update.outputs if each.request_id == request_id]
            between_steps()
        return outputs


@pytest.fixture(scope="module", params=VISION_FAMILIES[:2], ids=lambda family: family.name)
def opened(request, tmp_path_factory):
    return Served(save_vision_model(tmp_path_factory.mktemp("vision"), request.param), request.param)


@pytest.fixture
def served(opened):
    yield opened
    for request_id in opened.engine.request_ids():
        opened.engine.cancel(request_id)


@pytest.fixture
def decoded(served, monkeypatch):
    """Weak references to the memory of each image that the processor has made tiles of."""
    kind, found = type(served.processor), []
    process = kind.__call__

    def watch(self, *arguments, **options):
        result = process(self, *arguments, **options)
        if self is served.processor:
            found.append(weakref.ref(result["pixel_values"].untyped_storage()))
        return result

    monkeypatch.setattr(kind, "__call__", watch)
    return found


def test_a_stream_goes_on_while_an_image_is_decoded(served, monkeypatch):
    image, may_decode, open_image = picture(70, 50, 1), threading.Event(), PIL.Image.open
    monkeypatch.setattr(
        PIL.Image, "open", lambda *args, **more: may_decode.wait(20) and open_image(*args, **more)
    )
    served.engine.add(STREAM)
    served.engine.step()
    served.engine.add(served.request(1, image))
    # One step may read the tokens before the image's own.
    seen = [output.request_id for _ in range(6) for output in served.engine.step().outputs]
    assert seen in ([0] * 5, [0] * 6)
    may_decode.set()
    assert token_ids(served.finish(1)) == served.stock.greedy("<image>What?", [image], 4)[1]


def test_a_slow_tower_encodes_one_tile_a_step_beside_a_stream_and_choices_share_its_work(
    served, decoded, monkeypatch
):
    image, tiles_by_step, prepare = picture(64, 64, 2), [0], served.tower.prepare

    def slowly(self, *tile):
        tiles_by_step[-1] += 1
        time.sleep(0.11)
        return prepare(self, *tile)

    monkeypatch.setattr(served.tower, "prepare", slowly)
    served.engine.add(served.request(9, picture(9, 9, 2)))  # from which the engine learns a tile's time
    served.finish(9)
    served.engine.add(STREAM)
    served.engine.step()
    served.read(image)
    tiles_by_step[:] = [0]
    for request_id in (1, 2, 3):
        served.engine.add(replace(served.request(request_id, image), max_new_tokens=request_id + 1))
    outputs = served.finish(3, lambda: tiles_by_step.append(0))
    assert (max(tiles_by_step), sum(tiles_by_step), len(decoded)) == (1, 5, 2)
    assert token_ids(outputs) == served.stock.greedy("<image>What?", [image], 4)[1]


def test_decoded_images_are_given_back_when_none_is_in_use(served, decoded):
    served.engine.add(served.request(1, picture(40, 40, 3)))
    served.finish(1)
    deadline = time.monotonic() + 30
    assert decoded[0]() is not None
    while decoded[0]() is not None and time.monotonic() < deadline:
        time.sleep(0.05)
    assert decoded[0]() is None


def test_decoded_images_stay_within_their_bound_and_a_prompts_own_is_kept(served, decoded, monkeypatch):
    monkeypatch.setattr("tgi_server.worker.vision.cache.MAX_BYTES", 1)
    served.engine.add(served.request(1, image := picture(40, 40, 4)))
    served.engine.step()
    for seed in range(10, 16):
        served.read(picture(40, 40, seed))
    gc.collect()
    assert [each() is not None for each in decoded] == [True, *[False] * 5, True]
    assert token_ids(served.finish(1)) == served.stock.greedy("<image>What?", [image], 4)[1]


def test_an_image_is_decoded_once_for_each_tenant(served, decoded):
    image = picture(40, 40, 20)
    served.read(image, "first")
    for request_id, (tenant, decodings) in enumerate([("first", 1), ("second", 2), ("second", 2)], 1):
        served.engine.add(
            replace(served.request(request_id, image), tenant=tenant, cache_salt=str(request_id))
        )
        served.finish(request_id)
        assert len(decoded) == decodings


def test_a_file_that_cannot_be_decoded_fails_its_request_alone(served):
    request = served.request(1, picture(40, 40, 5))
    served.engine.add(replace(STREAM, max_new_tokens=200))
    served.engine.add(replace(request, images=(replace(request.images[0], data=b"no image"),)))
    assert served.finish(1)[-1].error
    served.engine.add(replace(STREAM, id=2, max_new_tokens=2))
    assert served.finish(2)[-1].finish_reason == "length"


def test_the_choices_of_a_request_share_one_copy_of_an_image_on_the_wire_and_in_the_engine():
    images = Image(data=b"a" * 100_000, places=(0,)), Image(data=b"b" * 50_000, places=(1,))
    command = Command(submit=tuple(replace(STREAM, id=at, images=images[at % 2 :]) for at in range(16)))
    sent = rpc.encode_command(command)
    received = rpc.decode_command(sent)
    assert (len(sent) < 160_000, received == command) == (True, True)
    assert len({id(image.data) for request in received.submit for image in request.images}) == 2
