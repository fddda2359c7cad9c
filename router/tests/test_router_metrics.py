from tgi_protocol.errors import GenerationError, OverloadedError, TemplateError, ValidationError
from tgi_protocol.messages import Output, Status, StepReport, Update
from tgi_router.metrics import Metrics


def samples(metrics):
    lines = [line for line in metrics.render().decode().splitlines() if not line.startswith("#")]
    return {series: float(value) for series, value in (line.rsplit(" ", 1) for line in lines)}


def test_names_are_exact_and_present_from_the_start():
    metrics = Metrics()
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
    metrics = Metrics()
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
    metrics = Metrics()
    step = StepReport(kind="decode", requests=2, seconds=0.25)
    metrics.record_update(Update(status=Status(), step=step))
    metrics.record_update(Update(status=Status(), step=step, outputs=(Output(request_id=1, error="NaN"),)))
    values = samples(metrics)
    names = ("count", "success", "failure", "duration_sum")
    assert [values[f'tgi_batch_inference_{name}{{method="decode"}}'] for name in names] == [2, 1, 1, 0.5]
    assert values['tgi_batch_inference_count{method="prefill"}'] == 0


def test_failures_are_labelled_by_kind_and_never_by_message():
    metrics = Metrics()
    errors = [ValidationError("x"), OverloadedError("x"), TemplateError("x"), GenerationError("x"), None]
    for count, error in enumerate(errors, start=1):
        metrics.count_failures(error, count)
    labels = ["validation", "overloaded", "template", "generation", "dropped"]
    assert [samples(metrics)[f'tgi_request_failure{{err="{label}"}}'] for label in labels] == [1, 2, 3, 4, 5]
