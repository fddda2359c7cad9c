"""Vercel's AI SDK, which checks each chunk against its own schema, reads whole streams."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from schemas.replies import body

pytestmark = [pytest.mark.release, pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js")]

PACKAGES = ["ai@6", "@ai-sdk/openai@3", "@ai-sdk/openai-compatible@2", "zod@4"]


def test_it_streams_text_and_a_tool_call(long_smollm, tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("npm", "install", "--prefix", ".", "--ignore-scripts", "--no-audit", "--no-fund", *PACKAGES)
    script = shutil.copy(Path(__file__).with_name("ai_sdk") / "stream.mjs", tmp_path)
    request = {"messages": [{"role": "user", "content": "List five colours."}], "temperature": 0}
    [choice] = body(long_smollm.http.post("/v1/chat/completions", json=request | {"max_tokens": 12}))[
        "choices"
    ]
    expected = [
        {"text": choice["message"]["content"], "calls": [], "errors": []},
        {"text": "", "calls": [["set_lamp", "boolean"]], "errors": []},
    ]
    assert json.loads(run("node", script, f"{long_smollm.url}/v1")) == {
        "openai": expected,
        "compatible": expected,
    }
