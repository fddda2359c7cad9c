"""Runs the examples in README.md and docs/, or in those of the checkout that DOCS_ROOT names.

An example that needs a card, Docker, a cluster or a large model is only parsed. With `-rP`, pytest prints
what was done with each example.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from itertools import pairwise
from pathlib import Path
from string import Template

import pytest

from harness import SCRIPTS, SMOLLM, Server, launch, local_only
from peft_reference import save_adapter
from pooling_reference import MINILM, MS_MARCO
from tgi_benchmark import arguments as benchmark_arguments
from tgi_launcher.cli import read_flags
from tgi_server.config.arguments import read_settings
from tgi_server.entrypoints import cli as server_cli

pytestmark = [pytest.mark.release, local_only]

REPOSITORY = Path(__file__).parents[1]
DOCS_ROOT = Path(os.environ.get("DOCS_ROOT", REPOSITORY))
PAGES = {
    page.name: page.read_text() for page in [DOCS_ROOT / "README.md", *sorted(DOCS_ROOT.glob("docs/*.md"))]
}

LAUNCHER, SERVER, BENCHMARK = (f"text-generation-{name}" for name in ("launcher", "server", "benchmark"))
OTHER_PROGRAMS = (
    "bash",
    "echo",
    "helm",
    "kubectl",
    "pip",
    "python",
    "sudo",
    "text-generation-router",
    "wget",
)
PLACEHOLDERS = {"MODEL": [SMOLLM], "...": [SMOLLM], "MODE": ["eager"], "FILE": ["./file"], "FLAGS": []}
EXAMPLE_URL = re.compile(r"(http://)?(localhost|127\.0\.0\.1|old|new):(8080|3000)")
# These flags are appended, because the benchmark's default workloads take many minutes on a CPU.
SMALL_LOAD = ("--streams", "2", "--input-tokens", "8", "--output-tokens", "4")
BENCHMARK_FLAGS = {
    "static": ("--runs", "1", "--warmups", "0"),
    "serving": (*SMALL_LOAD, "--runs", "1"),
    # Both sides are the same server, so any difference between them is noise.
    "compare": (*SMALL_LOAD, "--runs", "3", "--tolerance", "1000"),
    "report": (),
    "speculation": ("--runs", "1", "--output-tokens", "4"),
}
TIMEOUT_SECONDS = 1200
# The passage that the reranker chooses, and then an answer that is drawn from it.
EXPECTED_OUTPUT = {"embeddings.md": r"\AWork on the lighthouse ended in 1871.*\n.*1871"}
SIDE_MODELS = "--embedding-model", MINILM, "--reranker-model", MS_MARCO


def code_blocks(text, language):
    return [textwrap.dedent(block) for block in re.findall(rf"```{language}\n(.*?) *```", text, re.DOTALL)]


def inline_commands(text):
    found = re.findall(rf"`((?:{LAUNCHER}|{SERVER}|{BENCHMARK}|make) [^`]+)`", text)
    return [command for command in found if "--help" not in command]


def commands(script):
    """Yields each command of a shell script as its words and its environment variables."""
    variables, pending = {"PWD": str(REPOSITORY)}, ""
    for line in script.replace("\\\n", "").splitlines(keepends=True):
        pending += line
        try:
            words = shlex.split(Template(pending).safe_substitute(variables), comments=True)
        except ValueError:  # a quoted string continues on the next line
            continue
        pending, assigned = "", {}
        is_export = words[:1] == ["export"]
        words = [part for word in words[is_export:] for part in PLACEHOLDERS.get(word, [word])]
        while words and re.match(r"\w+=", words[0]):
            name, _, assigned[name] = words.pop(0).partition("=")
        if is_export or not words:
            variables |= assigned
        else:
            yield [Path(words[0]).name, *words[1:]], variables | assigned
    assert not pending, f"A quote is not closed: {pending}"


class ParsingDone(Exception):
    pass


def parse_server_flags(arguments):
    """Runs text-generation-server as far as the end of its argument parsing."""
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *_):
        raise ParsingDone(parse_args(parser, arguments))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        with pytest.raises(ParsingDone) as done:
            server_cli.main()
    return done.value.args[0]


def parse(words, variables):
    """Checks a command without running it. Returns False if it holds nothing of this project's to check."""
    program, *arguments = words
    if program in (LAUNCHER, SERVER):
        flags = read_flags(arguments) if program == LAUNCHER else parse_server_flags(arguments)
        if "--model-id" in arguments:
            read_settings(flags, variables)
    elif program == BENCHMARK:
        benchmark_arguments.parse(arguments)
    elif program == "make":
        # The `make` that started the tests would pass its own variables on, such as ARGS.
        command, env = ["make", "--dry-run", *arguments], {"PATH": os.environ["PATH"]}
        recipe = subprocess.check_output(command, cwd=REPOSITORY, env=env, text=True)
        for inner, _ in commands(recipe):
            if inner[0] in (LAUNCHER, SERVER, BENCHMARK):
                parse(inner, variables)
    elif words[:2] == ["docker", "run"]:
        image = next(index for index, word in enumerate(words) if word.startswith("tgi-hpu:"))
        options = list(pairwise(words[:image]))
        passed = dict(value.split("=", 1) for option, value in options if option == "-e" and "=" in value)
        parse([dict(options).get("--entrypoint", LAUNCHER), *words[image + 1 :]], passed)
    elif extra := re.fullmatch(r"pip install \.\[(.+)\]", " ".join(words)):
        assert f"\n{extra[1]} = [" in (REPOSITORY / "pyproject.toml").read_text()
    elif words[:3] == ["kubectl", "apply", "-f"]:
        assert (REPOSITORY / words[3]).is_file()
    else:
        assert program in OTHER_PROGRAMS, f"This test does not know how to check {program}."
        return False
    return True


class Workspace:
    """A working directory with the files that the examples name, and the server that they all share."""

    def __init__(self, folder, server, variables):
        self.folder, self.server, self.variables = folder, server, variables

    def localize(self, text):
        return EXAMPLE_URL.sub(self.server.url, text).replace("/data/", f"{self.folder}/")

    def execute(self, *command, **variables):
        variables = os.environ | self.variables | variables
        options = {"capture_output": True, "text": True, "timeout": TIMEOUT_SECONDS}
        result = subprocess.run(command, cwd=self.folder, env=variables, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        return result.stdout

    def can_run(self, words):
        if words[0] == BENCHMARK:
            return not any(word.startswith(("git+", "meta-llama/")) for word in words)
        if words[0] not in (LAUNCHER, SERVER) or "--ray-address" in words:
            return False
        if words[1] == "quantize" and "--prompts" in words:  # it needs an environment of its own
            return False
        if "--model-id" not in words:
            return SMOLLM in words or words[1] == "doctor"
        model = words[words.index("--model-id") + 1]
        return model == SMOLLM or (self.folder / model).is_dir()

    def run(self, words):
        program, *arguments = map(self.localize, words)
        if program == "curl":
            assert arguments[0].startswith(self.server.url)
            self.execute("curl", "--silent", "--show-error", "--fail-with-body", *arguments)
        elif program == LAUNCHER:
            self._launch(arguments)
        elif program == BENCHMARK:
            mode = benchmark_arguments.parse(arguments).mode
            socket_prefix = str(self.server.engine_socket).removesuffix("-0")
            self.execute(SCRIPTS / program, *arguments, *BENCHMARK_FLAGS[mode], SHARD_UDS_PATH=socket_prefix)
        elif arguments[0] == "serve":
            self._serve(arguments)
        else:
            self.execute(SCRIPTS / program, *arguments)

    def _launch(self, arguments):
        def take(flag):
            index = arguments.index(flag)
            del arguments[index]
            return arguments.pop(index)

        if "xla" in arguments:
            pytest.importorskip("jax")
        if "--port" in arguments:  # the harness chooses a free one
            take("--port")
        if "--api-keys-file" in arguments:  # the check below sends no key
            path = self.folder / take("--api-keys-file")
            with launch(SMOLLM, "--api-keys-file", str(path), env=self.variables) as own:
                assert own.http.post("/generate", json={"inputs": "Hi"}).status_code == 401
        model = take("--model-id") if "--model-id" in arguments else arguments.pop(0)
        with launch(
            model if model == SMOLLM else str(self.folder / model), *arguments, env=self.variables
        ) as own:
            assert "Paris" in "".join(
                token["text"]
                for token in own.generate("The capital of France is", max_new_tokens=4)["tokens"]
            )

    def _serve(self, arguments):
        log, variables = (
            self.folder / "serve.log",
            self.variables | {"SHARD_UDS_PATH": f"{self.folder}/shard"},
        )
        with log.open("w") as output:
            command = [SCRIPTS / SERVER, *arguments]
            process = subprocess.Popen(command, env=os.environ | variables, stdout=output, stderr=output)
        try:
            Server(process, 0, log).wait_until((self.folder / "shard-0").is_socket)
        finally:
            process.terminate()
            process.wait(30)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    (folder / "file").touch(0o755)
    (folder / "prompts.jsonl").write_text(json.dumps({"prompt": "The capital of France is"}))
    (folder / "data.jsonl").write_text(json.dumps({"instruction": "Greet me.", "output": "Ahoy!"}))
    (folder / "keys.yaml").write_text("".join(code_blocks(PAGES.get("tenants.md", ""), "yaml")[:1]))
    shutil.copy(REPOSITORY / "integration-tests/stored/0.1.0/benchmark.json", folder / "results.json")
    return folder


@pytest.fixture(autouse=True)
def _work_in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.fixture(scope="module")
def workspace(folder):
    save_adapter(SMOLLM, folder / "adapters" / "pirate-2")
    # `plan --tune` stores buckets in the compile cache, so the examples get a cache of their own.
    variables = {"COMPILE_CACHE": str(folder / "compiled")}
    flags = "--adapter-dir", str(folder / "adapters"), "--fine-tuning", *SIDE_MODELS
    with launch(SMOLLM, *flags, env=variables) as server:
        # It also needs the record of some traffic.
        server.generate("Monday,", max_new_tokens=2)
        server.wait_until(lambda: any((folder / "compiled").glob("shapes/*.json")))
        yield Workspace(folder, server, variables)


SCRIPT_BLOCKS = {
    f"{name}-{number}": block
    for name, text in PAGES.items()
    for number, block in enumerate(code_blocks(text, "sh"), 1)
}


@pytest.mark.parametrize("name", SCRIPT_BLOCKS)
def test_a_shell_example_runs_or_parses(name, workspace):
    for words, variables in commands(SCRIPT_BLOCKS[name]):
        outcome = "ran" if words[0] == "curl" or workspace.can_run(words) else "parsed"
        if words[0] != "curl" and not parse(words, variables):
            outcome = "not checked"
        if outcome == "ran":
            workspace.run(words)
        print(f"{outcome}: {name}: {shlex.join(words)}")


def python_blocks(name):
    blocks = code_blocks(PAGES[name], "python")
    if DOCS_ROOT != REPOSITORY:
        return blocks
    # test_llm.py runs this checkout's library.md, and test_fine_tuning.py its README's job. Both check more.
    if name == "library.md":
        return []
    return [block for block in blocks if not (name == "README.md" and "fine_tuning" in block)]


@pytest.mark.parametrize("name", [name for name in PAGES if python_blocks(name)])
def test_the_python_examples_of_a_page_run(name, workspace):
    if name == "responses-and-messages.md":
        pytest.skip("SmolLM2-135M never ends an agent's loop; test_agent_frameworks.py runs these clients")
    blocks = python_blocks(name)
    output = workspace.execute(sys.executable, "-c", workspace.localize("".join(blocks)))
    assert re.search(EXPECTED_OUTPUT.get(name, ""), output), output
    print(f"ran: {name}: {len(blocks)} Python blocks")


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if inline_commands(text)])
def test_the_commands_in_the_text_of_a_page_parse(name):
    for words, variables in commands("\n".join(inline_commands(PAGES[name]))):
        # A bare subcommand is the name of a command, and not an example of it.
        if len(words) > 2 or words[0] == "make":
            assert parse(words, variables)
            print(f"parsed: {name}: {shlex.join(words)}")
