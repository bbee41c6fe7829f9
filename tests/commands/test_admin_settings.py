import pytest

from sameseed.commands.batch import _for_a_batch
from sameseed.core.errors import SetupError
from sameseed.core.settings.configuration import load_settings, make_settings
from sameseed.deployments.preflight import check_admin, check_serve_args

KEY = "the-admin-secret"


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"admin_key": KEY}, "admin_key has no effect without admin_routes"),
        ({"admin_root": "/"}, "admin_root has no effect without admin_routes"),
        ({"admin_routes": True, "host": "0.0.0.0", "api_key": KEY}, "needs an admin_key on host 0.0.0.0"),
        ({"admin_routes": True, "host": "my-machine"}, "needs an admin_key"),
        ({"admin_routes": True, "admin_key": {KEY: 1}}, "admin_key must be"),
        ({"admin_routes": True, "admin_root": "/no/such/folder"}, "is not a folder"),
        ({"served_model_name": "a", "adapters": {"a": "folder"}}, "'a', which is the served model's"),
    ],
)
def test_what_would_be_open_or_have_no_effect_is_refused(values, words):
    with pytest.raises(SetupError, match=words) as refused:
        check_admin(make_settings(**values))
    assert KEY not in str(refused.value)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
def test_loopback_needs_no_key_and_the_root_becomes_absolute(host, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert check_admin(make_settings(admin_routes=True, host=host, admin_root=".")).admin_root == str(
        tmp_path
    )


def test_a_serve_config_needs_the_key_from_the_node_and_a_batch_on_that_node_ignores_it(monkeypatch):
    for args in ({"admin_routes": True}, {"admin_routes": True, "admin_key": KEY}):
        with pytest.raises(SetupError, match="SAMESEED_ADMIN_KEY") as refused:
            check_serve_args(args)
        assert KEY not in str(refused.value)
    monkeypatch.setenv("SAMESEED_ADMIN_KEY", KEY)
    assert check_serve_args({"admin_routes": True}).admin_key == (KEY,)
    assert _for_a_batch(load_settings()).admin_key == ()
