from typing import NamedTuple

import msgspec
import pytest

import device_process
import gaudi


class Target(NamedTuple):
    """The device under test. Each call starts a process that opens it."""

    is_real: bool
    settings: dict
    variables: dict

    def call(self, function, settings, *arguments):
        return gaudi.run_in_process(function, self.settings | settings, *arguments, variables=self.variables)

    def serve(self, folder, batches, times_steps=False, **settings):
        arguments = settings | {"model_id": folder}, msgspec.to_builtins(batches), times_steps
        return msgspec.convert(self.call(device_process.serve, *arguments), device_process.Served)


@pytest.fixture(scope="session")
def target(request, tmp_path_factory):
    """Finds the accelerator. Without one, tests fail if --accelerator asked for it, and are else skipped."""
    choice = request.config.getoption("--accelerator")
    # An empty cache hides no compilation.
    settings = {"compile_cache": str(tmp_path_factory.mktemp("compiled"))}
    variables = {"HF_HUB_OFFLINE": "1"}
    if choice == "cpu":
        return Target(False, settings | {"device": "cpu", "disable_custom_kernels": True}, variables)
    if choice == "stand-in":
        return Target(False, settings | {"device": "hpu"}, variables | gaudi.environment())
    probe = settings | {"model_id": "any", "disable_custom_kernels": True}
    device = gaudi.run_in_process(device_process.find_device, probe, variables=variables)
    if device == "cpu":
        message = "There is no usable Gaudi card or GPU"
        if choice is None:
            pytest.skip(message)
        pytest.exit(
            f"{message}: `text-generation-server doctor` says why. To run these tests without one, "
            "give make ACCELERATOR=stand-in or ACCELERATOR=cpu.",
            returncode=1,
        )
    return Target(True, settings | {"device": device}, variables)
