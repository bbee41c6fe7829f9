import json
import re
import socket
import subprocess
import sys
import tomllib

import pytest
import typer

from harness.servers import COMMAND, ROOT
from sameseed import cli
from sameseed.commands.flags import spell_out_switches, with_settings
from sameseed.core.errors import SetupError
from sameseed.core.settings import Scope
from sameseed.core.settings.catalog import CATALOG
from sameseed.core.settings.configuration import load_settings, make_settings, refuse_outside


def from_file(tmp_path, content):
    (tmp_path / "settings.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(tmp_path / "settings.yaml")


def from_arguments(*arguments):
    found, app = [], typer.Typer()

    @app.command()
    @with_settings(CATALOG, model_argument=True)
    def command(settings):
        found.append(settings)

    app(list(spell_out_switches(list(arguments))), standalone_mode=False)
    return found[0]


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("max_slots", "7", 7),
        ("stall_timeout", "2", 2.0),
        ("prefix_cache", "false", False),
        ("device", "cpu", "cpu"),
        ("request_timeout", "null", None),
        ("served_model_name", "a/b", ("a/b",)),
        ("logit_bias_presets", '{"x": {"ban_scripts": ["Han"]}}', {"x": {"ban_scripts": ["Han"]}}),
        ("request_defaults", '{"max_tokens": 20, "seed": 7}', {"max_tokens": 20, "seed": 7}),
    ],
)
def test_a_setting_reads_the_same_from_every_source(tmp_path, monkeypatch, name, text, value):
    found = [from_file(tmp_path, f"{name}: {text}"), from_arguments(CATALOG[name].flag, text)]
    monkeypatch.setenv(f"SAMESEED_{name.upper()}", text)
    assert [getattr(settings, name) for settings in [*found, load_settings()]] == [value] * 3


def test_flags_beat_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    (tmp_path / "settings.yaml").write_text("threads: 1\nmax_slots: 1\nmax_queue: 1")
    monkeypatch.setenv("SAMESEED_MAX_SLOTS", "2")
    monkeypatch.setenv("SAMESEED_MAX_QUEUE", "2")
    settings = from_arguments("--config", str(tmp_path / "settings.yaml"), "--max-queue", "3")
    assert (settings.threads, settings.max_slots, settings.max_queue) == (1, 2, 3)


def test_switches_lists_and_the_model_argument():
    settings = from_arguments(
        "--exclude-input-in-output", "gpt2", "--no-prefix-cache", "--api-key", "a,b", "--api-key=c"
    )
    assert (settings.model, settings.exclude_input_in_output, settings.prefix_cache) == ("gpt2", True, False)
    assert settings.api_key == ("a", "b", "c")
    assert from_arguments("--port", "1", "--port", "2").port == 2
    with pytest.raises(typer.BadParameter, match="twice"):
        from_arguments("gpt2", "--model", "other")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_loads_however_an_editor_saved_it(tmp_path, encoding, newline):
    text = "served_model_name: modèle\n# a comment\nchat_template: |\n  a\n  b\n".replace("\n", newline)
    settings = from_file(tmp_path, text.encode(encoding))
    assert (settings.served_model_name, settings.chat_template) == (("modèle",), "a\nb\n")


def test_a_file_that_a_json_writer_saved_has_the_same_values(tmp_path):
    defaults = {"min_p": 1e-05, "top_p": 2.5e-07, "stop": ["👩‍🔧", "1e-5"]}
    assert from_file(tmp_path, json.dumps({"request_defaults": defaults})).request_defaults == defaults
    assert from_file(tmp_path, "revision: 1234e56").revision == "1234e56"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max_slot: 3", "'max_slot' is not a setting .*Did you mean max_slots"),
        ("max-slots: 3", "Did you mean max_slots"),
        ("max_slots: 0", "max_slots must be an integer from 1, not 0"),
        ("max_slots: true", "max_slots must be an integer"),
        ("expect_fingerprint: c1e0bacb5995", "must be `fp_` and 12 hex digits"),
        ("device: gpu", "device must be one of auto, cpu, cuda"),
        ("stall_timeout: .nan", "stall_timeout must be a number"),
        ("port: 1\nport: 2", "line 2: 'port' is given twice"),
        ("- port", "setting: value"),
        ("port: [1", "line 1"),
        (b"model: \xe9", "UTF-8"),
    ],
)
def test_a_wrong_file_is_refused_in_one_line(tmp_path, content, message):
    with pytest.raises(SetupError, match=message) as refusal:
        from_file(tmp_path, content)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    "content",
    [
        "api_key: 987654",
        "watermark_key_file: 987654",
        "api_key: '987654",
        "api_key: *987654",
        "api_key: !987654 x",
    ],
)
def test_a_refusal_never_shows_a_key(tmp_path, content):
    with pytest.raises(SetupError) as refusal:
        from_file(tmp_path, content)
    assert "987654" not in str(refusal.value)


@pytest.mark.parametrize(
    ("variable", "text", "message"),
    [
        ("SAMESEED_MAXSLOTS", "3", "'SAMESEED_MAXSLOTS' is not a setting. Did you mean SAMESEED_MAX_SLOTS"),
        ("SAMESEED_PORT", "http", r"port must be .*, not 'http' \(from SAMESEED_PORT\)"),
        ("SAMESEED_REQUEST_DEFAULTS", "{seed: 7}", "must be JSON: .* double quotes at character 2"),
        ("SAMESEED_REQUEST_DEFAULTS", "[7]", "must be a mapping of names to values"),
        ("SAMESEED_API_KEY", "", "api_key must be"),  # an unset secret must not open the server
    ],
)
def test_a_wrong_variable_is_named(monkeypatch, variable, text, message):
    monkeypatch.setenv(variable, text)
    with pytest.raises(SetupError, match=message):
        load_settings()


def test_the_variables_of_a_kubernetes_service_named_like_us_are_not_settings(monkeypatch):
    monkeypatch.setenv("SAMESEED_PORT", "tcp://10.0.0.1:80")
    monkeypatch.setenv("SAMESEED_SERVICE_HOST", "10.0.0.1")
    monkeypatch.setenv("SAMESEED_SERVE_SVC_SERVICE_PORT_SERVE", "80")
    monkeypatch.setenv("SAMESEED_SERVE_SVC_PORT_80_TCP_ADDR", "10.0.0.1")
    assert load_settings() == make_settings()


@pytest.mark.parametrize(
    "values",
    [
        {"max_model_len": 100, "kv_cache_tokens": 99},
        {"min_replicas": 3, "max_replicas": 2},
        {"ingress_replicas": 3, "max_ingress_replicas": 2},
        {"replicas": 2, "max_replicas": 2},
        {"min_replicas": 0},
        {"downscale_delay": 5},
        {"reasoning_start": "<think>"},
        {"device": "cuda", "kernels": "numba"},
        {"metrics_port": 8000},
        {"ray_address": "auto", "metrics_port": 9000},
        {"watermark_enforce": True},
        {"watermark_key_file": "key", "watermark_alpha": 0.5},
        {"watermark_key_file": "key", "watermark_dedup": "none", "watermark_history": 5},
    ],
    ids=str,
)
def test_a_setting_that_could_not_work_is_refused_by_name(values):
    with pytest.raises(SetupError, match=list(values)[-1]):
        make_settings(**values)


def test_an_upper_bound_may_equal_its_lower_bound():
    assert make_settings(min_replicas=2, max_replicas=2).max_replicas == 2


@pytest.mark.parametrize(
    ("scope", "accepted", "refused"),
    [
        (Scope.LLM, {"speculate": 2}, {"replicas": 2}),
        (Scope.BATCH, {"replicas": 2}, {"max_queue": 2}),
        (Scope.SERVE_CONFIG, {"max_queue": 2}, {"port": 2}),
    ],
)
def test_a_scope_refuses_only_the_settings_outside_it(scope, accepted, refused):
    refuse_outside(make_settings(**accepted), scope, "here")
    with pytest.raises(SetupError, match=f"^{next(iter(refused))} has no effect here"):
        refuse_outside(make_settings(**accepted, **refused), scope, "here")


def test_the_reference_page_describes_every_setting_as_the_help_does():
    page = (ROOT / "docs/settings.md").read_text()
    expected = []
    for name, info in CATALOG.items():
        default = "" if info.default in (None, (), {}) else f"`{json.dumps(info.default)}`"
        scopes = ", ".join(scope.name.lower() for scope in info.scopes)
        expected.append(
            (info.heading, f"| `{name}` | {default} | {info.accepts} | {info.description} | {scopes} |")
        )
    sections = [section.splitlines() for section in page.split("\n## ")[1:]]
    assert [(lines[0], line) for lines in sections for line in lines if line.startswith("| `")] == expected


def refusal(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["sameseed", "serve", *map(str, arguments)])
    monkeypatch.setattr("sameseed.commands.serve.interrupt_on_signals", lambda: None)
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    *progress, line = capsys.readouterr().err.splitlines()
    assert all(step.startswith(("Fetching", "Joining")) for step in progress)
    return line


def test_a_start_that_cannot_work_ends_in_one_line(monkeypatch, capsys, tmp_path, tiny_model):
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in refusal(monkeypatch, capsys, "--port", port)
    assert "refused" in refusal(monkeypatch, capsys, tiny_model, "--ray-address", f"127.0.0.1:{port}")
    assert "--max-slots" in refusal(monkeypatch, capsys, "--max-slot", 1)
    assert "max_surge_percent has no effect" in refusal(monkeypatch, capsys, "--max-surge-percent", 0)
    assert "absent" in refusal(monkeypatch, capsys, tmp_path / "absent", "--port", port)
    assert "mamba" in refusal(monkeypatch, capsys, tmp_path, "--port", port)


def test_the_version_is_that_of_the_package():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    result = subprocess.run([*COMMAND, "--version"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, f"sameseed {version}\n")


def test_help_needs_no_heavy_import():
    result = subprocess.run(
        [COMMAND[0], "-X", "importtime", *COMMAND[1:], "serve", "--help"], capture_output=True, text=True
    )
    assert "--max-slots" in result.stdout
    assert not re.search(r"\| +(ray|torch|transformers|numba)$", result.stderr, re.M)
