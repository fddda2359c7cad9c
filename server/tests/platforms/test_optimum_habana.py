"""Tests of the fallback runner on the Gaudi test double, with transformers' and optimum-habana's classes."""

import os
import subprocess
import sys
from unittest import mock

import pytest

from families import BY_NAME
from gaudi import environment, run_on_card
from references import Reference
from small_models import greedy, save_family
from test_gaudi_fp8 import mode_variables

# These are installed without dependencies, so that torch is not replaced. They shadow this environment's own.
PACKAGES = (
    *("optimum-habana==1.21.*", "optimum==2.0.*", "transformers==4.55.*", "tokenizers==0.21.*"),
    *("huggingface-hub<1", "accelerate==1.10.1", "sentence-transformers==3.3.1", "peft==0.17.*"),
    *(
        "kernels==0.9.*",
        "datasets==3.6.*",
        "diffusers==0.35.1",
        "importlib-metadata",
        "zipp",
        "sentencepiece",
    ),
)
REQUESTS = greedy(0, 37, 40), greedy(1, 9, 12)


def extend_the_double():
    """Mocks the modules that optimum-habana imports but no served model uses."""
    import importlib.abc
    import importlib.machinery

    class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
        def find_spec(self, name, path, target=None):
            if name.partition(".")[0] in ("habana_frameworks", "torchvision", "sklearn"):
                return importlib.machinery.ModuleSpec(name, self, is_package=True)
            return None

        def exec_module(self, module):
            module.__getattr__ = lambda name: getattr(mock.MagicMock(), name)

    import transformers.modeling_utils  # noqa: F401 - it must find none of them

    sys.meta_path.append(Absent())


def serve(folder, execution, with_optimum):
    from small_models import open_engine

    if with_optimum:
        extend_the_double()
    settings = {
        "device": "hpu",
        "dtype": "float32",
        "execution": execution,
        "block_size": 16,
        "max_batch_size": 2,
    }
    engine = open_engine(folder, 2, **settings, warmup="full", max_batch_prefill_tokens=None)
    while not engine.warmup.done:
        engine.warmup.warm_next()
    engine.add(REQUESTS[0])
    updates = [engine.step() for _ in range(8)]
    engine.add(REQUESTS[1])
    while engine.has_work:
        updates.append(engine.step())
    outputs = [output for update in updates for output in update.outputs]
    return {
        "answers": [[each.token.id for each in outputs if each.request_id == number] for number in (0, 1)],
        "max_batch_size": max(update.step.requests for update in updates if update.step),
        "compilations": engine.status().serving_compilations,
        "classes": type(engine.executor.worker.runner.forward.model).__module__.partition(".")[0],
    }


def expected(folder, classes):
    answers = [
        Reference(folder).greedy(each.prompt_ids, each.max_new_tokens, eos_token_id=None) for each in REQUESTS
    ]
    return {"answers": answers, "max_batch_size": 2, "compilations": 0, "classes": classes}


@pytest.mark.release
def test_transformers_classes_run_in_graphs(tmp_path):
    folder = save_family(tmp_path, BY_NAME["Falcon RW"])
    found = run_on_card(serve, folder, "graphs", False, variables=mode_variables("graphs"))
    assert found == expected(folder, "transformers")


@pytest.fixture(scope="module")
def with_optimum(tmp_path_factory):
    folder = tmp_path_factory.mktemp("optimum")
    install = sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", folder
    subprocess.run([*install, *PACKAGES], check=True)
    scripts = f"{os.path.dirname(sys.executable)}{os.pathsep}{environment()['PATH']}"  # it runs `pip list`
    return {"PYTHONPATH": f"{folder}{os.pathsep}{environment()['PYTHONPATH']}", "PATH": scripts}


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "execution"),
    [("MPT", "graphs"), *((name, "eager") for name in ("Bloom", "Falcon"))],
)
def test_optimum_habanas_classes_give_transformers_tokens_with_a_request_joining(
    with_optimum, tmp_path, name, execution
):
    folder = save_family(tmp_path, BY_NAME[name])
    for path in tmp_path.glob("tokenizer*"):  # as transformers 5 saves them, 4.55 cannot read them
        if path.name != "tokenizer.json":
            path.write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    found = run_on_card(serve, folder, execution, True, variables=with_optimum | mode_variables(execution))
    assert found == expected(folder, "transformers" if name == "Bloom" else "optimum")
