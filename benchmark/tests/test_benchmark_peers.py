import pytest

from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.peers.backend import LaunchConfig


def test_weights_are_converted_once_for_each_model_and_format_and_never_kept_unfinished(tmp_path):
    def weights(model_id, dtype, convert):
        launch = LaunchConfig(
            model_id=model_id, dtype=dtype, threads=1, scenarios=[], folder=tmp_path / "kept", program=None
        )
        return launch.converted_weights(".gguf", convert).read_text()

    def fill_the_disk(path):
        path.write_text("half")
        raise OSError("No space left on device")

    with pytest.raises(BenchmarkError, match="No space left"):
        weights("org/a", "f16", fill_the_disk)
    assert weights("org/a", "f16", lambda path: path.write_text("first")) == "first"
    assert weights("org/a", "f16", fill_the_disk) == "first"
    assert weights("org/a", "q4_0", lambda path: path.write_text("second")) == "second"
    assert weights("../a", "f16", lambda path: path.write_text("third")) == "third"
    assert len(list((tmp_path / "kept").iterdir())) == 3
