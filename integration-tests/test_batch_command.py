import json
import subprocess
import time

import pytest

from harness import GPT2, SCRIPTS, local_only, reference, run_in_process

pytestmark = local_only

FLAGS = "--model-id", GPT2, "--dtype", "float32", "--max-batch-size", "2", "--max-total-tokens", "64"


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.release
def test_a_killed_run_goes_on_and_bad_lines_fail_alone(tmp_path):
    given, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    entries = [{"Prompt": f"Day {number}:", "id": number} for number in range(24)]
    drawn = {
        "prompt_token_ids": [7, 8],
        "temperature": 1,
        "max_tokens": 5.0,
        "top_p": None,
        "ignore_eos": True,
    }
    lines = [
        "{not json",
        "",
        json.dumps({"prompt": "a", "top_p": 7}),
        *map(json.dumps, [*entries, drawn, "Plain"]),
    ]
    given.write_text("\ufeff" + "\r\n".join(lines))
    arguments = "batch", "--input", given, "--output", output, "--max-tokens", "12", *FLAGS
    with subprocess.Popen(
        [SCRIPTS / "text-generation-server", *arguments], stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None and not (output.exists() and output.read_text().count("outputs") > 3):
            time.sleep(0.01)
        process.kill()
    early = [record for record in records(output) if "outputs" in record]
    assert 3 < len(early) < 24
    # A mark that it would lose if it were answered again, and a line that the kill has torn.
    output.write_text(output.read_text().replace('"outputs"', '"kept": true, "outputs"') + '{"format_vers')

    result = run_in_process(*arguments)
    assert result.returncode == 1, result.stderr
    assert "2 lines have an error" in result.stderr, result.stderr
    broken, refused, *answered, sampled, plain = found = records(output)
    assert [record["line"] for record in found] == [1, *range(3, len(lines) + 1)]
    assert "not valid JSON" in broken["error"]
    assert "`top_p`" in refused["error"]
    assert sum("kept" in record for record in found) == len(early)
    assert [record["extra"]["id"] for record in answered] == list(range(24))
    stock = reference(GPT2)
    for record in (*answered[::6], plain):
        assert record["outputs"][0]["token_ids"] == stock.greedy(stock.tokenizer.encode(record["prompt"]), 12)
    assert sampled["prompt_tokens"] == 2
    assert len(sampled["outputs"][0]["token_ids"]) == 5

    before = output.read_bytes()
    result = run_in_process(*arguments, "--temperature", "0.5")
    assert result.returncode == 2
    assert "cannot be resumed" in result.stderr
    assert output.read_bytes() == before


@pytest.mark.parametrize("content", ["my notes", "my notes\n", '{"line": 1}\n'])
def test_a_file_that_is_no_result_is_left_alone(tmp_path, content):
    (given := tmp_path / "in.jsonl").write_text('"Hello"\n')
    (output := tmp_path / "out.jsonl").write_text(content)
    result = run_in_process("batch", "--input", given, "--output", output, *FLAGS)
    assert result.returncode == 2
    assert "name a new file" in result.stderr
    assert output.read_text() == content


def test_format_1_is_resumed(tmp_path):
    (given := tmp_path / "in.jsonl").write_text('"Hello"\n')
    line = '{"format_version": 1, "line": 1, "outputs": [], "key": "e6b1c373cfdd0e49"}\n'
    (output := tmp_path / "out.jsonl").write_text(line)
    result = run_in_process("batch", "--input", given, "--output", output, *FLAGS)
    assert result.returncode == 0
    assert output.read_text() == line
