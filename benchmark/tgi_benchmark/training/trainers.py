"""The two ways to train next to a server. Each yields a function that returns the number of steps so far."""

import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.load import request_json
from tgi_benchmark.process import server_threads, start_process

LORA_RANK, SEQUENCE_LENGTH, TARGET_MODULES = 64, 256, ("q_proj", "v_proj")
_WARMUP_STEPS = 2
_BOUNDARY = "tgi-hpu-benchmark"

StepCounter = Callable[[], int]


@contextlib.contextmanager
def server_job(url: str, texts: Sequence[str]) -> Iterator[StepCounter]:
    """Runs a fine-tuning job inside the server, through its API."""
    lines = "\n".join(json.dumps({"prompt": "", "completion": text}) for text in texts)
    fields = ('name="purpose"\r\n\r\nfine-tune', f'name="file"; filename="texts"\r\n\r\n{lines}')
    form = "".join(f"--{_BOUNDARY}\r\nContent-Disposition: form-data; {each}\r\n" for each in fields)
    file = request_json(
        f"{url}/v1/files", f"{form}--{_BOUNDARY}--\r\n".encode(), f"multipart/form-data; boundary={_BOUNDARY}"
    )
    settings = {
        "lora_rank": LORA_RANK,
        "target_modules": TARGET_MODULES,
        "batch_size": 1,
        "n_epochs": 10**5,
        "truncate": True,
    }
    jobs = f"{url}/v1/fine_tuning/jobs"
    job = (
        f"{jobs}/"
        + request_json(jobs, {"model": "tgi", "training_file": file["id"], "hyperparameters": settings})["id"]
    )

    def count() -> int:
        if (state := request_json(job))["error"]:
            raise BenchmarkError(state["error"]["message"])
        return (state["trained_tokens"] or 0) // SEQUENCE_LENGTH

    yield _wait_for_warmup(count)
    request_json(f"{job}/cancel", {})


@contextlib.contextmanager
def peft_process(model_id: str) -> Iterator[StepCounter]:
    """Runs PEFT in a separate process."""
    with tempfile.NamedTemporaryFile() as steps:
        arguments = model_id, str(LORA_RANK), str(SEQUENCE_LENGTH), ",".join(TARGET_MODULES), steps.name
        with start_process(
            [sys.executable, "-m", f"{__package__}.peft_worker", *arguments], server_threads()
        ) as worker:

            def count() -> int:
                if worker.process.poll() is not None:
                    raise BenchmarkError(f"PEFT's process has ended: {worker.last_log_line()}")
                return Path(steps.name).stat().st_size

            yield _wait_for_warmup(count)


def _wait_for_warmup(count: StepCounter) -> StepCounter:
    while count() < _WARMUP_STEPS:
        time.sleep(0.2)
    return count
