import itertools
import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.load import Endpoint
from tgi_benchmark.prompts import load_tokenizer, read_prompt_file
from tgi_benchmark.prompts import make_prompts as endless_prompts
from tgi_benchmark.results import Workload

CORPUS = [" ".join(map("".join, itertools.product("abcdefg", repeat=3)))] * 2


def train(pre_tokenizer, decoder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoder
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<s>"], show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def like_gpt2():
    return train(pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel())


def like_llama2():
    tokenizer = train(pre_tokenizers.Metaspace(), decoders.Metaspace())
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def make_prompts(tokenizer, workload):
    prompts = endless_prompts(tokenizer, workload)
    return [list(itertools.islice(prompts, workload.streams)) for _ in range(1 + workload.runs)]


def workload(input_tokens=16, seed=0):
    return Workload(streams=8, input_tokens=input_tokens, output_tokens=1, runs=3, seed=seed)


@pytest.mark.parametrize("build", [like_gpt2, like_llama2])
@pytest.mark.parametrize("length", [2, 3, 128, 1000])
def test_every_prompt_has_the_asked_length(build, length):
    tokenizer = build()
    runs = make_prompts(tokenizer, workload(length))
    assert [[len(tokenizer.encode(prompt)) for prompt in run] for run in runs] == [[length] * 8] * 4


@pytest.mark.parametrize("build", [like_gpt2, like_llama2])
def test_no_two_prompts_start_alike(build):
    tokenizer = build()
    prompts = itertools.chain(*make_prompts(tokenizer, workload()))
    assert len({tokenizer.encode(prompt, add_special_tokens=False).ids[0] for prompt in prompts}) == 32


def test_the_seed_decides_the_prompts():
    tokenizer = like_gpt2()
    first, again, other = (make_prompts(tokenizer, workload(seed=seed)) for seed in (1, 1, 2))
    assert first == again
    assert set(itertools.chain(*first)).isdisjoint(itertools.chain(*other))


def test_a_length_that_the_start_token_fills_is_refused():
    with pytest.raises(BenchmarkError, match="--input-tokens must be at least 2"):
        make_prompts(like_llama2(), workload(1))


def test_stored_truncation_and_padding_are_switched_off(tmp_path):
    tokenizer = like_gpt2()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=4)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    loaded = load_tokenizer(str(tmp_path))
    assert [len(loaded.encode(" a" * count)) for count in (1, 9)] == [1, 9]


@pytest.mark.parametrize(
    ("record", "texts"),
    [
        ({"instruction": "Add", "input": "1 and 2", "output": "3"}, {"user": "Add\n\n1 and 2"}),
        (
            {"conversations": [{"from": role, "value": role} for role in ("gpt", "human", "gpt")]},
            {"user": "human"},
        ),
        (
            {
                "system": "Be kind",
                "messages": [{"role": role, "content": role} for role in ("user", "assistant")],
            },
            {"system": "Be kind", "user": "user"},
        ),
    ],
)
def test_a_files_prompt_is_sent_whole_and_without_its_answer(tmp_path, record, texts):
    (path := tmp_path / "prompts.jsonl").write_text(json.dumps(record))
    [prompt] = read_prompt_file(path)
    chat, plain = (
        Endpoint("").body(
            Workload(streams=1, input_tokens=None, output_tokens=1, runs=1, seed=0, api=api), prompt
        )
        for api in ("chat", "completions")
    )
    assert chat["messages"] == [{"role": role, "content": text} for role, text in texts.items()]
    assert plain["prompt"] == "\n\n".join(texts.values())
