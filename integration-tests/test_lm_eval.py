"""lm-eval scores a small task through the server as it does through transformers."""

import json
import subprocess

import pytest

from harness import SCRIPTS, SMOLLM

pytestmark = pytest.mark.release

QUESTIONS = [
    ("What do bees make?", ["honey", "steel girders", "a noise like 🦉"]),
    ("Which day follows Monday?", ["Tuesday", "Friday", "None of them."]),
    ("What is 12 + 30?", ["42", "1230", "forty-one"]),
    ("Où est la tour Eiffel ?", ["à Paris", "à Zürich", "東京"]),
    ("Complete the code:\n\nfor i in", ["range(10):", "while", "  \n"]),
]


def scores(folder, model, arguments):
    output = folder / model
    command = [SCRIPTS / "lm_eval", "--model", model, "--model_args", arguments, "--device", "cpu"]
    command += ["--tasks", "quiz", "--include_path", folder, "--log_samples", "--output_path", output]
    run = subprocess.run([*command, "--batch_size", "3"], capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr[-4000:]
    [samples] = output.rglob("samples_*.jsonl")
    answers = [
        answer for line in samples.read_text().splitlines() for answer in json.loads(line)["filtered_resps"]
    ]
    return [float(score) for score, _ in answers], [is_greedy for _, is_greedy in answers]


def test_log_likelihoods_are_those_of_the_hf_model(smollm, tmp_path):
    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS]
    (tmp_path / "quiz.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "quiz.jsonl")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "quiz.yaml").write_text(json.dumps(task))
    served, served_greedy = scores(
        tmp_path, "local-completions", f"model={SMOLLM},base_url={smollm.url}/v1/completions,max_length=128"
    )
    stock, stock_greedy = scores(tmp_path, "hf", f"pretrained={SMOLLM},dtype=float32")
    assert len(served) == 15
    assert served == pytest.approx(stock, abs=1e-3)
    assert served_greedy == stock_greedy
