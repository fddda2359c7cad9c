"""Agent frameworks on their defaults each finish a tool loop with structured output, streamed or not.

Only the environment points them at the server. They are imported late, as they are slow and optional.
"""

import asyncio
import contextlib

import pytest

from reciter import serve_reciter
from sdk_types import REPORT, TEMPLATE, Report, call, thought

pytestmark = [
    pytest.mark.release,
    pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"]),
]

QUESTION = "What is the weather in Oslo?"
LOOK_UP = thought("I need the tool.") + call("weather", city="Oslo")
AS_TEXT = thought("Now I know.") + REPORT.model_dump_json()


def weather(city: str) -> str:
    """Returns the temperature in a city."""
    return f"21 degrees in {city}"


@pytest.fixture(scope="module")
def reciter():
    with (
        serve_reciter(TEMPLATE, "--max-total-tokens", "4096", "--api-key", "key") as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        variables = {
            "OPENAI_BASE_URL": f"{server.url}/v1",
            "ANTHROPIC_BASE_URL": server.url,
            "OPENAI_API_KEY": "key",
            "ANTHROPIC_API_KEY": "key",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
            "LANGSMITH_TRACING": "false",
        }
        for name, value in variables.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture(scope="module")
def loop():
    """One event loop for all tests, as the Agents SDK keeps its connections in a global client."""
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        yield loop


def as_call(name):
    return thought("Now I know.") + call(name, **REPORT.model_dump())


def check(reciter, report, *, keeps_thinking=True):
    assert report == REPORT
    assert call("weather", city="Oslo") in reciter.prompts[-1]
    assert weather("Oslo") in reciter.prompts[-1]
    assert "I need the tool." in reciter.prompts[-1] or not keeps_thinking


def test_the_openai_agents_sdk(reciter, loop, stream):
    from agents import Agent, Runner, function_tool

    async def run():
        agent = Agent(name="Forecaster", tools=[function_tool(weather)], output_type=Report)
        if not stream:
            return await Runner.run(agent, QUESTION)
        result = Runner.run_streamed(agent, QUESTION)
        assert [event async for event in result.stream_events()]
        return result

    # The SDK's default model comes with settings of its own, which may turn thinking off.
    reciter.recite(call("weather", city="Oslo"), REPORT.model_dump_json())
    check(reciter, loop.run_until_complete(run()).final_output, keeps_thinking=False)


@pytest.mark.parametrize("model", ["openai:tgi", "openai-chat:tgi", "anthropic:tgi"])
def test_pydantic_ai(reciter, loop, stream, model):
    from pydantic_ai import Agent

    async def run():
        async with Agent(model, tools=[weather], output_type=Report) as agent:
            if not stream:
                return (await agent.run(QUESTION)).output
            async with agent.run_stream(QUESTION) as result:
                return await result.get_output()

    reciter.recite(LOOK_UP, as_call("final_result"))
    check(reciter, loop.run_until_complete(run()))


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@pytest.mark.parametrize("is_native", [False, True], ids=["default", "native"])
def test_langchain(reciter, stream, api, is_native):
    from langchain.agents import create_agent
    from langchain.agents.structured_output import ProviderStrategy
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    if api == "messages":
        model = ChatAnthropic(model="tgi")
    else:
        model = ChatOpenAI(model="tgi", use_responses_api=api == "responses")
    agent = create_agent(model, [weather], response_format=ProviderStrategy(Report) if is_native else Report)
    reciter.recite(LOOK_UP, AS_TEXT if is_native else as_call("Report"))
    question = {"messages": [{"role": "user", "content": QUESTION}]}
    if stream:
        *_, (_, state) = agent.stream(question, stream_mode=["messages", "values"])
    else:
        state = agent.invoke(question)
    # On chats, LangChain drops the fields that OpenAI itself does not have.
    check(reciter, state["structured_response"], keeps_thinking=api != "chat")
