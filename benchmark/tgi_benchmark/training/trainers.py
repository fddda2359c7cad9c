"""The two ways to train beside a server. Each gives a function that counts its steps so far."""

import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.machine import server_threads
from tgi_benchmark.process import started

RANK, LENGTH, TARGETS = 64, 256, ("q_proj", "v_proj")
_STEPS_TO_WARM_UP = 2
_BOUNDARY = "tgi-hpu-benchmark"

Counter = Callable[[], int]


def call(url: str, body: Any = None, content_type: str = "application/json") -> Any:
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        with build_opener(ProxyHandler({})).open(Request(url, data, {"content-type": content_type})) as reply:
            return json.load(reply)
    except HTTPError as error:
        raise BenchmarkError(f"{url} refuses: {error.read().decode(errors='replace')}") from None
    except OSError as error:
        raise BenchmarkError(f"{url} does not answer: {error}") from None


@contextlib.contextmanager
def own_job(url: str, texts: Sequence[str]) -> Iterator[Counter]:
    lines = "\n".join(json.dumps({"prompt": "", "completion": text}) for text in texts)
    fields = ('name="purpose"\r\n\r\nfine-tune', f'name="file"; filename="texts"\r\n\r\n{lines}')
    form = "".join(f"--{_BOUNDARY}\r\nContent-Disposition: form-data; {each}\r\n" for each in fields)
    file = call(
        f"{url}/v1/files", f"{form}--{_BOUNDARY}--\r\n".encode(), f"multipart/form-data; boundary={_BOUNDARY}"
    )
    settings = {
        "lora_rank": RANK,
        "target_modules": TARGETS,
        "batch_size": 1,
        "n_epochs": 10**5,
        "truncate": True,
    }
    jobs = f"{url}/v1/fine_tuning/jobs"
    job = (
        f"{jobs}/"
        + call(jobs, {"model": "tgi", "training_file": file["id"], "hyperparameters": settings})["id"]
    )

    def count() -> int:
        if (state := call(job))["error"]:
            raise BenchmarkError(state["error"]["message"])
        return (state["trained_tokens"] or 0) // LENGTH

    yield _warmed(count)
    call(f"{job}/cancel", {})


@contextlib.contextmanager
def peft_process(model_id: str) -> Iterator[Counter]:
    with tempfile.NamedTemporaryFile() as steps:
        arguments = model_id, str(RANK), str(LENGTH), ",".join(TARGETS), steps.name
        with started(
            [sys.executable, "-m", f"{__package__}.peft_worker", *arguments], server_threads()
        ) as worker:

            def count() -> int:
                if worker.process.poll() is not None:
                    raise BenchmarkError(f"PEFT's process has ended: {worker.last_words()}")
                return Path(steps.name).stat().st_size

            yield _warmed(count)


def _warmed(count: Counter) -> Counter:
    while count() < _STEPS_TO_WARM_UP:
        time.sleep(0.2)
    return count
