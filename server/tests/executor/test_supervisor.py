import os
from pathlib import Path

from tgi_server.config.config import Config
from tgi_server.config.environment import SCRATCH_NAME
from tgi_server.executor.supervision.supervisor import ENGINE_MODULE, open_replicas


def test_the_scratch_folder_and_its_variable_end_with_the_replicas(tmp_path, monkeypatch):
    monkeypatch.delenv(SCRATCH_NAME, raising=False)
    config = Config.from_settings(model_id="any", shard_uds_path=str(tmp_path / "shard"))
    with open_replicas(config, ENGINE_MODULE):
        folder = Path(os.environ[SCRATCH_NAME])
        assert folder.is_dir()
    assert SCRATCH_NAME not in os.environ
    assert not folder.exists()
