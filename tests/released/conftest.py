import pytest

from tests.released.models import MODELS, write_model


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for name in MODELS:
        write_model(name, folder / name)
    return folder


@pytest.fixture(scope="package")
def key_file(models):
    (models / "watermark.key").write_text("12345678901234567890\n")
    return str(models / "watermark.key")
