import json

import pytest


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """Enough of a model for a job that never reaches an engine."""
    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "max_position_embeddings": 64}))
    return folder
