import pytest

from tests.support.chats import chats_by_template


@pytest.fixture(scope="package")
def chats(tmp_path_factory):
    return chats_by_template(tmp_path_factory.mktemp("families"))
