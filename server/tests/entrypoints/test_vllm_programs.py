"""`LLM` as the programs that were written for vLLM use it."""

import asyncio
import copy
import json
import pickle
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from openai.types.chat import ChatCompletionMessage
from tqdm import tqdm

import reciter
from model_families import family_tokenizer
from references import GPT2, Reference, reference
from small_models import random_prompt, save_model
from tgi_server import LLM, BeamSearchParams, LoRARequest, RequestError, SamplingParams, TokensPrompt

SMALL = {"dtype": "float32", "max_model_len": 128, "max_num_seqs": 4, "enforce_eager": True, "warmup": "off"}
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
QUESTION = [{"role": "user", "content": "Light the hall."}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("llama"), vocab_size=len(reference(GPT2).tokenizer))
    Path(folder, "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6, "top_k": 1}')
    return folder


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model=model, enable_lora=True, max_loras=2, chat_template=TEMPLATE, **SMALL) as opened:
        yield opened


def tokens(results):
    return [each.outputs[0].token_ids for each in results]


def test_the_tokenizer_is_the_engines_with_the_template_in_use(llm):
    tokenizer, [result] = llm.get_tokenizer(), llm.chat(QUESTION, GREEDY)
    rendered = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    assert rendered == result.prompt == "user: Light the hall.\nassistant:"
    assert tokenizer.encode(rendered) == result.prompt_token_ids


def test_a_call_can_bring_its_own_template(llm):
    own = "Q: {{ messages[0].content }}{{ eos_token }}A:"
    prompts = [llm.chat(QUESTION, GREEDY, chat_template=each)[0].prompt for each in (own, None)]
    assert prompts == ["Q: Light the hall.<|endoftext|>A:", "user: Light the hall.\nassistant:"]


def test_a_call_without_parameters_takes_the_models(llm):
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.6, top_k=1)
    assert tokens(llm.generate("Hello")) == tokens(llm.generate("Hello", SamplingParams(temperature=0)))


def test_results_have_vllms_attributes(llm, capsys):
    prompt = TokensPrompt(prompt_token_ids=random_prompt(100, 0))
    [first] = llm.generate(prompt, GREEDY, use_tqdm=partial(tqdm, desc="Mine"))
    assert "Mine" in capsys.readouterr().err
    token_id, text = first.outputs[0].token_ids[2], first.outputs[0].text[4:8]
    stops = [
        SamplingParams(temperature=0, **each) for each in ({"stop_token_ids": [token_id]}, {"stop": text})
    ]
    results = [first, *llm.generate([prompt] * 2, stops)]
    assert [each.outputs[0].stop_reason for each in results] == [None, token_id, text]
    assert [int(each.request_id) - int(first.request_id) for each in results] == [0, 1, 2]
    assert 0 == first.num_cached_tokens < results[1].num_cached_tokens < 100
    assert (first.finished, first.outputs[0].finished(), first.outputs[0].content) == (True, True, None)


def test_a_logprob_is_a_float_with_a_rank_and_a_token(llm, model):
    [result] = llm.generate("Monday, then", SamplingParams(temperature=0, logprobs=3, prompt_logprobs=1))
    stock, table = Reference(model), result.outputs[0].logprobs[0]
    with torch.no_grad():
        top = stock.model(torch.tensor([result.prompt_token_ids])).logits[0, -1].log_softmax(-1).topk(3)
    for each in (table, copy.deepcopy(table), pickle.loads(pickle.dumps(table))):
        assert [(token_id, value.rank, value.decoded_token) for token_id, value in each.items()] == [
            (token_id, rank, stock.tokenizer.decode([token_id]))
            for rank, token_id in enumerate(top.indices.tolist(), 1)
        ]
        assert [value.logprob for value in each.values()] == pytest.approx(top.values.tolist(), abs=1e-3)
    assert list(json.loads(json.dumps(table)).values()) == [value.logprob for value in table.values()]
    assert [value.rank for value in result.prompt_logprobs[1].values()] == [None, 1]


def test_beams_start_with_their_prompt(llm, model):
    stock = Reference(model)
    [output] = llm.beam_search([{"prompt": "Monday,"}], BeamSearchParams(beam_width=3, max_tokens=5))
    prompt, best = stock.tokenizer.encode("Monday,"), output.sequences[0]
    assert best.tokens == prompt + stock.greedy(prompt, 5, num_beams=3)
    assert best.text == stock.tokenizer.decode(best.tokens)
    assert best.cum_logprob == pytest.approx(sum(stock.logprobs(best.tokens)[-5:]), abs=1e-3)
    assert len({each.text for each in output.sequences}) == 3


def test_lora_requests_load_on_first_use_and_equal_peft(llm, model, tmp_path):
    import peft

    prompt, requests, stocks = random_prompt(20, 0), [None], [Reference(model)]
    for number in range(1, 4):
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        stocks.append(stock := Reference(model))
        torch.manual_seed(number)
        peft.get_peft_model(stock.model, config).save_pretrained(tmp_path / str(number))
        requests.append(LoRARequest("the same name", number, str(tmp_path / str(number))))
    results = llm.generate([prompt] * 4, GREEDY, lora_request=requests)
    answers = tokens(results)
    assert answers == [
        stock.greedy_choices(prompt, each) for stock, each in zip(stocks, answers, strict=True)
    ]
    assert (len(set(map(tuple, answers))), [each.lora_request for each in results]) == (4, requests)
    # The last two stay loaded, and the first is read again.
    assert tokens(llm.generate(prompt, GREEDY, lora_request=requests[1])) == [answers[1]]
    shutil.rmtree(tmp_path)
    assert tokens(llm.generate(prompt, GREEDY, lora_request=requests[3])) == [answers[3]]
    with pytest.raises(RequestError, match=r"Prompt 0: the adapter 'the same name' .* Check `lora_path`"):
        llm.generate(prompt, GREEDY, lora_request=requests[2])


@pytest.mark.parametrize(
    ("method", "prompt", "keywords", "message"),
    [
        ("generate", "a", {"lora_request": "own"}, "must be one LoRARequest"),
        ("generate", "a", {"lora_request": [None, None]}, "or 1: one for each prompt"),
        ("generate", {"prompt": "a", "mm_processor_kwargs": {"fps": 1}}, {}, "`mm_processor_kwargs` is not"),
        ("generate", {"prompt": "a", "multi_modal_data": {"audio": b"a"}}, {}, "`audio` is not"),
        ("generate", {"prompt": "a", "multi_modal_data": {"image": b"a"}}, {}, "image 1 cannot be used"),
        ("generate", {"prompt_token_ids": [1], "multi_modal_data": {"image": b"a"}}, {}, "needs the text"),
        ("chat", QUESTION, {"tools": [print]}, r"`tools\[0\]`"),
        ("chat", QUESTION, {"chat_template": "own.jinja"}, "not its file's name"),
        ("chat", QUESTION, {"chat_template": "{% if"}, "does not compile"),
        ("chat", QUESTION, {"tool_choice": "required"}, "`tools` is empty"),
        ("chat", [{"role": "assistant", "tool_calls": [{"id": "a"}]}], {}, 'needs a "name"'),
    ],
)
def test_what_cannot_be_honoured_is_named(llm, method, prompt, keywords, message):
    with pytest.raises(RequestError, match=message):
        getattr(llm, method)(prompt, **keywords)


def test_a_tool_loop_with_thinking(tmp_path):
    name, room = "reasoning and tools", {"type": "object", "properties": {"room": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "set_lamp", "parameters": room}}]
    call = {"name": "set_lamp", "arguments": {"room": "hall"}}
    calling = f"<think>\nIt is dark.\n</think>\n\nAt once.\n<tool_call>\n{json.dumps(call)}\n</tool_call>"
    musing = "<think>\nNo tool.\n</think>\n\nI cannot."
    render = partial(family_tokenizer(name).apply_chat_template, add_generation_prompt=True)
    scripts = {
        len(render(QUESTION)["input_ids"]): musing,
        len(render(QUESTION, tools)["input_ids"]): calling,
    }
    params = SamplingParams(temperature=0, max_tokens=200)

    async def stream(params):
        return "".join([text async for text in llm.stream_generate(QUESTION, params)])

    with LLM(reciter.save(tmp_path, name, scripts), **SMALL | {"max_model_len": 1024}) as llm:
        [answer] = llm.chat(QUESTION, params, tools=tools)[0].outputs
        assert (answer.text, answer.reasoning, answer.content.strip()) == (calling, "It is dark.", "At once.")
        said = {"role": "assistant", "content": answer.content, "tool_calls": answer.tool_calls}
        [made] = ChatCompletionMessage.model_validate(said).tool_calls
        assert {"name": made.function.name, "arguments": json.loads(made.function.arguments)} == call

        told = {"role": "tool", "tool_call_id": made.id, "content": "Done."}
        history = [*QUESTION, said | {"reasoning_content": answer.reasoning}, told]
        [result] = llm.chat(history, params, tools=tools, reasoning_effort="none")
        history[1]["tool_calls"] = [{"function": call}]
        assert result.prompt == render(history, tools, enable_thinking=False, tokenize=False)

        [plain] = llm.chat(QUESTION, params, tools=tools, tool_choice="none")[0].outputs
        assert (plain.reasoning, plain.content, plain.tool_calls) == ("No tool.", "I cannot.", None)
        assert asyncio.run(stream(params)) == plain.text == musing
        stopped = SamplingParams(temperature=0, max_tokens=200, stop="cannot")
        assert asyncio.run(stream(stopped)) == musing.removesuffix("cannot.")
        with pytest.raises(RequestError, match="enable_lora=True"):
            llm.chat(QUESTION, params, lora_request=LoRARequest("own", 1, tmp_path))
