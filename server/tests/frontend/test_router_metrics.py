import re

import pytest

from tgi_server.frontend.metrics import Metrics, RouterState
from tgi_server.protocol.errors import GenerationError, OverloadedError, TemplateError, ValidationError
from tgi_server.protocol.messages import (
    EngineInfo,
    Output,
    ScoredToken,
    Status,
    StepReport,
    TokenizerFiles,
    Update,
)

IDLE = RouterState(is_ready=False, slots_taken=0, slots=128, held=0)


def samples(metrics):
    lines = [line for line in metrics.render().decode().splitlines() if not line.startswith("#")]
    return {series: float(value) for series, value in (line.rsplit(" ", 1) for line in lines)}


def test_names_are_exact_and_present_from_the_start():
    metrics = Metrics(lambda: IDLE)
    text = metrics.render().decode()
    assert "_created" not in text
    assert "# TYPE tgi_request_count counter\n" in text
    assert set(samples(metrics).values()) == {0}
    assert {series.partition("{")[0] for series in samples(metrics) if "_total_" not in series} >= {
        "tgi_request_count",
        "tgi_request_success",
        "tgi_request_failure",
        "tgi_batch_inference_count",
        "tgi_batch_inference_success",
        "tgi_batch_inference_failure",
        "tgi_queue_size",
        "tgi_request_input_length_bucket",
        "tgi_request_time_to_first_token_count",
        "tgi_compilations_total",
        "tgi_padding_tokens_total",
        "tgi_prefix_cache_hit_tokens_total",
        "tgi_preemptions_total",
    }


def test_gauges_follow_the_engine_and_counters_outlast_it():
    metrics = Metrics(lambda: IDLE)
    metrics.record_update(Update(status=Status(waiting=1, preemptions=2, warmup_compilations=4)))
    metrics.record_update(Update(status=Status(waiting=3, running=2, preemptions=5, warmup_compilations=4)))
    assert (samples(metrics)["tgi_queue_size"], samples(metrics)["tgi_batch_current_size"]) == (3, 2)
    metrics.forget_engine()
    metrics.record_update(Update(status=Status(preemptions=1)))
    values = samples(metrics)
    assert (values["tgi_queue_size"], values["tgi_preemptions_total"]) == (0, 6)
    assert values['tgi_compilations_total{phase="warmup"}'] == 4
    assert values['tgi_compilations_total{phase="serving"}'] == 0


def test_steps_are_counted_by_kind_and_outcome():
    metrics = Metrics(lambda: IDLE)
    step = StepReport(kind="decode", requests=2, seconds=0.25)
    metrics.record_update(Update(status=Status(), step=step))
    metrics.record_update(Update(status=Status(), step=step, outputs=(Output(request_id=1, error="NaN"),)))
    values = samples(metrics)
    names = ("count", "success", "failure", "duration_sum")
    assert [values[f'tgi_batch_inference_{name}{{method="decode"}}'] for name in names] == [2, 1, 1, 0.5]
    assert values['tgi_batch_inference_count{method="prefill"}'] == 0


def test_failures_are_labelled_by_kind_and_never_by_message():
    metrics = Metrics(lambda: IDLE)
    errors = [ValidationError("x"), OverloadedError("x"), TemplateError("x"), GenerationError("x"), None]
    for count, error in enumerate(errors, start=1):
        metrics.count_failures(error, count)
    labels = ["validation", "overloaded", "template", "generation", "dropped"]
    assert [samples(metrics)[f'tgi_request_failure{{err="{label}"}}'] for label in labels] == [1, 2, 3, 4, 5]


def test_every_metric_of_tgi_has_its_type_and_labels():
    methods = ['method="decode"', 'method="prefill"']
    failures = ("dropped", "generation", "incomplete", "overloaded", "template", "timeout", "validation")
    stages = ("", "validation_", "queue_", "inference_", "mean_time_per_token_")
    expected = {
        "counter": {
            "request_count": [""],
            "request_success": [""],
            "request_failure": [f'err="{kind}"' for kind in failures],
            **{f"batch_inference_{name}": methods for name in ("count", "success", "failure")},
            "batch_concat": [f'reason="{why}"' for why in ("backpressure", "chunking", "wait_exceeded")],
        },
        "gauge": {
            name: [""]
            for name in (
                "queue_size",
                "batch_current_size",
                "batch_current_max_tokens",
                "batch_max_total_tokens",
            )
        },
        "histogram": {
            **{f"request_{stage}duration": [""] for stage in stages},
            **{f"batch_{stage}_duration": methods for stage in ("inference", "forward", "decode", "filter")},
            "batch_concat_duration": methods[:1],
            **{f"request_{name}": [""] for name in ("input_length", "generated_tokens", "max_new_tokens")},
            "batch_next_size": [""],
        },
        "summary": {"request_skipped_tokens": [""]},
    }
    text = Metrics(lambda: IDLE).render().decode()
    for kind, names in expected.items():
        suffix = "" if kind in ("counter", "gauge") else "_sum"
        for name, labels in names.items():
            assert f"# TYPE tgi_{name} {kind}\n" in text
            assert sorted(re.findall(rf"^tgi_{name}{suffix}(?:{{(.*)}})? ", text, re.MULTILINE)) == labels


def test_buckets_are_those_of_tgi():
    metrics = Metrics(lambda: IDLE)
    limits = {"max_input_tokens": 1000, "max_total_tokens": 2000, "max_batch_total_tokens": 4000}
    engine = {"model_id": "m", "dtype": "float32", "device": "cpu", "execution": "eager", "vocab_size": 9}
    batches = {"max_batch_prefill_tokens": 1000, "max_batch_size": 4}
    metrics.set_limits(EngineInfo(**limits, **engine, **batches, tokenizer=TokenizerFiles(tokenizer_json="")))

    def bounds(name):
        pattern = rf'^tgi_{name}_bucket{{le="([\d.e-]+)"(?:,method="decode")?}}'
        return list(map(float, re.findall(pattern, metrics.render().decode(), re.MULTILINE)))

    for name in ("request_duration", "batch_forward_duration", "batch_concat_duration"):
        assert bounds(name) == pytest.approx([0.0001 * 1.5**power for power in range(1, 36)])
    assert bounds("request_input_length") == list(range(10, 1001, 10))
    assert bounds("request_generated_tokens") == bounds("request_max_new_tokens") == list(range(20, 2001, 20))
    assert bounds("batch_next_size") == list(range(1, 1025))


def test_drafts_and_joins_are_counted():
    metrics = Metrics(lambda: IDLE)
    outputs = tuple(Output(request_id=number, token=ScoredToken(5, -1.0)) for number in (1, 1, 1, 2))
    for kind, running, step_outputs in ("prefill", 1, ()), ("prefill", 2, ()), ("decode", 2, outputs):
        status = Status(running=running, draft_tokens=4, accepted_draft_tokens=2)
        step = StepReport(kind=kind, requests=1, seconds=0.1)
        metrics.record_update(Update(status=status, step=step, outputs=step_outputs))
    values = samples(metrics)
    assert (values["tgi_draft_tokens_total"], values["tgi_accepted_draft_tokens_total"]) == (4, 2)
    assert (values["tgi_request_skipped_tokens_sum"], values["tgi_request_skipped_tokens_count"]) == (2, 2)
    assert values['tgi_batch_concat{reason="chunking"}'] == 1
