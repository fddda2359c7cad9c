"""`PoolingCall` on a small seeded embedder, whose engine runs in this process."""

import asyncio
import contextlib

import pytest

from small_pooling_models import TEXTS, save_embedder
from tgi_server.config.config import Config
from tgi_server.entrypoints.engines import open_async_llm
from tgi_server.entrypoints.llm.event_loop import EventLoopThread
from tgi_server.frontend.admission import RequestContext
from tgi_server.frontend.pooling import tasks
from tgi_server.frontend.pooling.call import PoolingCall
from tgi_server.frontend.pooling.inputs import InputOptions, Wording
from tgi_server.frontend.tenants import Tenant
from tgi_server.protocol.errors import DeadlineError, OverloadedError


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Gives a function that runs `test(llm)` on the event loop of the module's one `AsyncLLM`."""
    folder = save_embedder(tmp_path_factory.mktemp("embedder"))
    config = Config.from_settings(model_id=folder, dtype="float32", execution="eager", warmup="off")
    with contextlib.closing(EventLoopThread()) as loop:
        llm = loop.enter(open_async_llm(config))
        yield lambda test: loop.wait(asyncio.wait_for(test(llm), 120))


def embed(llm, texts, context, **options):
    return tasks.embed(PoolingCall(llm, "embed", context, **options), texts, InputOptions(), Wording("{}"))


def test_a_call_is_charged_to_its_tenant_and_carries_its_priority(run, monkeypatch):
    async def test(llm):
        (tenant := Tenant("search")).set_limits(max_concurrent_requests=1, tokens_per_minute=10)
        client, seen = llm.replicas.serving[0].client, set()
        submit = client.submit
        monkeypatch.setattr(
            client, "submit", lambda each: (seen.add((each.tenant, each.priority)), submit(each))
        )
        await embed(llm, TEXTS, RequestContext(tenant=tenant), priority=-3)
        assert seen == {("search", -3)}
        assert tenant.prompt_tokens == sum(len(text.split()) + 2 for text in TEXTS)
        with pytest.raises(OverloadedError, match="10 tokens a minute"):
            await embed(llm, TEXTS, RequestContext(tenant=tenant))
        assert tenant.running == 0

    run(test)


@pytest.mark.parametrize("cause", [ConnectionError, DeadlineError, asyncio.CancelledError])
def test_a_call_that_ends_early_leaves_none_of_its_inputs_running(run, cause):
    async def test(llm):
        has_begun, results = asyncio.Event(), []

        async def leave():
            await has_begun.wait()
            return ConnectionError()

        def note_result():
            results.append(None)
            has_begun.set()
            if cause is asyncio.CancelledError:
                task.cancel()

        limits = {ConnectionError: {"watch_client": leave}, DeadlineError: {"timeout": 0}}
        context = RequestContext(**limits.get(cause, {}))
        task = asyncio.create_task(embed(llm, TEXTS * 300, context, on_progress=note_result))
        with pytest.raises(cause):
            await task
        assert len(results) < 300 * len(TEXTS)
        assert (context.slots.taken, llm.replicas.serving[0].requests) == (0, 0)
        assert len(await embed(llm, TEXTS, RequestContext())) == len(TEXTS)

    run(test)
