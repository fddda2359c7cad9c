"""Grammars on small real models."""

import queue
import re
import threading

import pytest
from llguidance import LLParserLimits
from msgspec.structs import replace

from references import GPT2, reference
from small_models import open_engine, random_prompt, run, save_model, token_ids
from tgi_server.engine import structured_output
from tgi_server.engine.core_loop import EngineCoreLoop
from tgi_server.frontend.options import Grammar
from tgi_server.frontend.structured_output.grammar import compile_grammar
from tgi_server.protocol.messages import Command, Request, Sampling

PATTERN = r"([a-f][0-9]){12}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), "mistral", sliding_window=24, vocab_size=50304)


def guided(request_id, **fields):
    grammar = compile_grammar(Grammar("regex", PATTERN))
    prompt = random_prompt(14, request_id)
    return Request(id=request_id, prompt_ids=prompt, max_new_tokens=40, grammar=grammar, **fields)


def test_a_grammar_holds_through_preemption_overlap_and_a_resumed_answer(folder):
    engine = open_engine(folder, steps_in_flight=2, max_total_tokens=64, max_batch_total_tokens=64)
    requests = [guided(at, ignore_eos=True, sampling=Sampling(temperature=1, seed=at)) for at in range(4)]
    answers = run(engine, *requests)
    assert engine.status().preemptions > 0
    for outputs in answers:
        assert re.fullmatch(PATTERN, reference(GPT2).tokenizer.decode(token_ids(outputs[:-1])))
        assert outputs[-1].finish_reason == "eos_token"
    whole = token_ids(answers[0])
    [rest] = run(engine, replace(requests[0], generated_ids=tuple(whole[:3])))
    assert token_ids(rest) == whole[3:]


def test_steps_go_on_while_a_grammar_compiles_and_it_can_be_cancelled_meanwhile(folder):
    engine, may_compile, updates = open_engine(folder), threading.Event(), queue.SimpleQueue()
    compile_now = engine.grammars.compile
    engine.grammars.compile = lambda request: may_compile.wait(60) and compile_now(request)
    loop = EngineCoreLoop(engine)
    loop.attach(updates.put)
    threading.Thread(target=loop.run, daemon=True).start()

    def outputs_until_the_end_of(request_id):
        seen = []
        while not any(each.request_id == request_id and each.finish_reason for each in seen):
            seen += updates.get(timeout=60).outputs
        return seen

    free = Request(id=0, prompt_ids=(5, 6), max_new_tokens=4, ignore_eos=True)
    loop.send(
        Command(submit=(guided(1), replace(guided(2), grammar="start: <no_such_token>"), guided(3), free))
    )
    loop.send(Command(cancel=(1,)))
    assert [output.request_id for output in outputs_until_the_end_of(0)] == [0] * 4
    may_compile.set()
    later = outputs_until_the_end_of(3)
    assert {output.request_id for output in later} == {2, 3}
    assert [output.request_id for output in later if "no_such_token" in (output.error or "")] == [2]


def test_a_grammar_does_not_wait_for_slow_ones_to_compile(folder):
    engine, may_compile, updates = open_engine(folder), threading.Event(), queue.SimpleQueue()
    compile_now = engine.grammars.compile
    engine.grammars.compile = lambda request: (
        (request.id == 0 or may_compile.wait(30)) and compile_now(request)
    )
    loop = EngineCoreLoop(engine)
    loop.attach(updates.put)
    threading.Thread(target=loop.run, daemon=True).start()
    loop.send(Command(submit=tuple(guided(at) for at in range(12, -1, -1))))
    while not (outputs := updates.get(timeout=60).outputs):
        pass
    loop.stop()
    may_compile.set()
    assert [(output.request_id, output.error) for output in outputs] == [(0, None)]


def test_a_slow_mask_holds_up_only_its_own_request_and_changes_no_token(folder, monkeypatch):
    request, may_mask = guided(1, sampling=Sampling(temperature=1, seed=1)), threading.Event()
    engine = open_engine(folder)
    [wanted] = run(engine, request)
    next_mask = structured_output.GrammarMatcher._next_mask
    monkeypatch.setattr(structured_output, "_SLOW_MASK_SECONDS", -1)
    monkeypatch.setattr(
        structured_output.GrammarMatcher, "_next_mask", lambda *args: may_mask.wait(30) and next_mask(*args)
    )
    engine.add(request)
    engine.add(Request(id=0, prompt_ids=(5, 6), max_new_tokens=6, ignore_eos=True))
    outputs = [output for _ in range(6) for output in engine.step().outputs]
    assert sorted(output.request_id for output in outputs) == [0] * 6 + [1]
    may_mask.set()
    while engine.has_work:
        outputs += engine.step().outputs
    assert token_ids([output for output in outputs if output.request_id == 1]) == token_ids(wanted)


def test_an_answer_outlasts_llguidances_limit_on_states(folder, monkeypatch):
    engine = open_engine(folder)
    request = replace(guided(1), grammar=compile_grammar(Grammar("regex", "[a-z]*a[a-z]{300}")))
    [wanted] = run(engine, request)
    # Each of its 40 masks makes some hundred new states.
    monkeypatch.setattr(structured_output, "PARSER_LIMITS", LLParserLimits(max_lexer_states=3000))
    [outputs] = run(engine, request)
    assert token_ids(outputs) == token_ids(wanted)
