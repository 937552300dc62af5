import pytest

from watch.trackers import mlflow_server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as running:
        yield running


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """W&B's client writes only here."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    return tmp_path


@pytest.fixture
def experiment(server, tmp_path, monkeypatch):
    """The name of a new one, with the environment set to reach it."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://{server.link.address}")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    return tmp_path.name
