"""The real text-generation, huggingface_hub and openai clients, sync and async."""

import asyncio

import huggingface_hub
import openai
import pytest
import text_generation

from harness import SMOLLM, reference

PROMPT = "Monday, Tuesday, Wednesday,"
ANSWER = " Thursday, Friday,"
MESSAGES = [{"role": "user", "content": "List five colours."}]
TOO_LONG = [{"role": "user", "content": " a" * 400}]
LIMIT = "at most 128 tokens"
CHAT = {"messages": MESSAGES, "max_tokens": 4, "temperature": 0}

# The clients warn about their own older calls.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def chat_answer():
    model = reference(SMOLLM)
    ids = model.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=True)
    return model.tokenizer.decode(model.greedy(ids["input_ids"], 4))


def joined_deltas(chunks):
    return "".join(choice.delta.content for chunk in chunks for choice in chunk.choices)


async def listed(stream):
    return [item async for item in stream]


def test_text_generation(smollm, chat_answer):
    client = text_generation.Client(smollm.url, timeout=120)
    reply = client.generate(PROMPT, max_new_tokens=4, decoder_input_details=True, top_n_tokens=2)
    assert reply.generated_text == ANSWER
    assert len(reply.details.prefill) == 6
    assert len(reply.details.top_tokens) == 4
    items = list(client.generate_stream(PROMPT, stop_sequences=["Friday,"]))
    assert "".join(item.token.text for item in items) == items[-1].generated_text == ANSWER
    assert items[-1].details.finish_reason == "stop_sequence"
    assert client.chat(**CHAT).choices[0].message.content == chat_answer
    assert joined_deltas(client.chat(**CHAT, stream=True)) == chat_answer

    with pytest.raises(text_generation.errors.ValidationError, match=LIMIT):
        client.generate(" a" * 200)
    with pytest.raises(text_generation.errors.ValidationError, match=LIMIT):
        list(client.generate_stream(" a" * 200))
    with pytest.raises(text_generation.errors.ValidationError, match=f"^Input validation .*{LIMIT}"):
        client.chat(TOO_LONG)
    # This call trips over a fault of its own while it reads any error; at least it is not silent.
    with pytest.raises(AttributeError, match="status"):
        list(client.chat(TOO_LONG, stream=True))


def test_text_generation_async(smollm, chat_answer):
    async def use():
        client = text_generation.AsyncClient(smollm.url, timeout=120)
        assert (await client.generate(PROMPT, max_new_tokens=4)).generated_text == ANSWER
        assert (await listed(client.generate_stream(PROMPT, max_new_tokens=4)))[-1].generated_text == ANSWER
        assert (await client.chat(**CHAT)).choices[0].message.content == chat_answer
        assert joined_deltas(await listed(await client.chat(**CHAT, stream=True))) == chat_answer
        with pytest.raises(text_generation.errors.ValidationError, match=LIMIT):
            await listed(await client.chat(TOO_LONG, stream=True))

    asyncio.run(use())


def test_inference_client(smollm, chat_answer):
    client = huggingface_hub.InferenceClient(smollm.url, token="unused")
    assert client.text_generation(PROMPT, max_new_tokens=4, return_full_text=False) == ANSWER
    assert client.text_generation(PROMPT, max_new_tokens=4, details=True).details.generated_tokens == 4
    assert "".join(client.text_generation(PROMPT, max_new_tokens=4, stream=True)) == ANSWER
    assert client.chat_completion(**CHAT).choices[0].message.content == chat_answer
    assert joined_deltas(client.chat_completion(**CHAT, stream=True)) == chat_answer

    with pytest.raises(huggingface_hub.errors.ValidationError, match=LIMIT):
        client.text_generation(" a" * 200)
    with pytest.raises(huggingface_hub.errors.HfHubHTTPError, match=LIMIT):
        client.chat_completion(TOO_LONG, stream=True)


def test_inference_client_async(smollm, chat_answer):
    async def use():
        async with huggingface_hub.AsyncInferenceClient(smollm.url, token="unused") as client:
            assert await client.text_generation(PROMPT, max_new_tokens=4, return_full_text=False) == ANSWER
            pieces = await listed(await client.text_generation(PROMPT, max_new_tokens=4, stream=True))
            assert "".join(pieces) == ANSWER
            assert (await client.chat_completion(**CHAT)).choices[0].message.content == chat_answer
            assert (
                joined_deltas(await listed(await client.chat_completion(**CHAT, stream=True))) == chat_answer
            )
            with pytest.raises(huggingface_hub.errors.HfHubHTTPError, match=LIMIT):
                await client.chat_completion(TOO_LONG, stream=True)

    asyncio.run(use())


def test_openai(smollm, chat_answer):
    with openai.OpenAI(base_url=f"{smollm.url}/v1", api_key="unused") as client:
        completion = {"model": "tgi", "prompt": PROMPT, "max_tokens": 4, "temperature": 0}
        (choice,) = client.completions.create(**completion, logprobs=1).choices
        assert choice.text == "".join(choice.logprobs.tokens) == ANSWER
        assert (
            "".join(c.choices[0].text for c in client.completions.create(**completion, stream=True)) == ANSWER
        )
        assert client.chat.completions.create(model="tgi", **CHAT).choices[0].message.content == chat_answer
        with client.chat.completions.stream(
            model="tgi", **CHAT | {"max_tokens": 8, "stop": chat_answer[-2:]}
        ) as s:
            message = s.get_final_completion().choices[0].message
        assert message.role == "assistant"
        assert message.content == chat_answer.partition(chat_answer[-2:])[0]

        # With this model's name and this field, it is still not taken for the text-generation client.
        penalized = {"model": "tgi", "extra_body": {"repetition_penalty": 1.0}}
        with client.chat.completions.stream(
            **penalized, **CHAT | {"max_tokens": 8, "stop": chat_answer[-2:]}
        ) as s:
            assert s.get_final_completion().choices[0].message == message
        with pytest.raises(openai.BadRequestError, match=LIMIT):
            client.chat.completions.create(model="tgi", messages=TOO_LONG, stream=True)


def test_openai_async(smollm, chat_answer):
    async def use():
        async with openai.AsyncOpenAI(base_url=f"{smollm.url}/v1", api_key="unused") as client:
            reply = await client.completions.create(model="tgi", prompt=PROMPT, max_tokens=4, temperature=0)
            assert reply.choices[0].text == ANSWER
            usage = {"include_usage": True}
            stream = await client.chat.completions.create(
                model="tgi", **CHAT, stream=True, stream_options=usage
            )
            chunks = await listed(stream)
            assert joined_deltas(chunks) == chat_answer
            assert chunks[-1].usage.completion_tokens == 4
            with pytest.raises(openai.BadRequestError, match=LIMIT):
                await client.chat.completions.create(model="tgi", messages=TOO_LONG, stream=True)

    asyncio.run(use())
