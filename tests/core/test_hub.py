"""Starting from the hub and its cache, against a mock hub on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from huggingface_hub import constants

from harness.gguf_files import Types, write_gguf
from harness.servers import COMMAND, free_port
from sameseed.core.checkpoint import hub as client
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.errors import SetupError
from sameseed.core.fingerprint import fingerprint
from sameseed.core.settings import Settings
from sameseed.core.tokens.vocabulary import Vocabulary

MODEL, FIRST, SECOND = "someone/tiny", "a" * 40, "b" * 40
SILENT = 0  # instead of a status: accept the connection, and never answer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.asked.append(path)
        status = hub.status(path)
        if status == SILENT:
            hub.closing.wait(30)
            return
        if "/resolve/" in path:
            body = hub.files[unquote(path.partition("/resolve/")[2].partition("/")[2])]
        elif "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": "0"}
                for name, data in hub.files.items()
            ]
            body = json.dumps(listing).encode()
        else:
            body = json.dumps({"id": MODEL, "sha": hub.commit}).encode()
        body = body if status == 200 else b"{}"
        self.send_response(status)
        self.send_header("X-Repo-Commit", hub.commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    """`hub.now` is a clock that only the pauses between retries move."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {path.name: path.read_bytes() for path in tiny_model.iterdir()} | {"merges.txt": b""}
    server.commit, server.status, server.asked, server.now = FIRST, lambda path: 200, [], 0
    server.closing, server.cache = threading.Event(), tmp_path / "models--someone--tiny"

    def sleep(seconds):
        server.now += seconds

    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    clock = SimpleNamespace(sleep=sleep, monotonic=lambda: server.now)
    monkeypatch.setattr(client, "time", clock)
    monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def forget_the_listing(hub, monkeypatch):
    """As in a cache that transformers or an older huggingface_hub filled."""
    shutil.rmtree(hub.cache / "trees")
    monkeypatch.setattr("huggingface_hub._tree_cache._IN_MEMORY_TREE_CACHE", {})


def test_a_pinned_and_cached_revision_asks_nothing(hub):
    checkpoint = open_checkpoint(MODEL, weights=True)
    hub.asked.clear()
    assert open_checkpoint(MODEL, FIRST, weights=True) == checkpoint
    assert hub.asked == []


def test_a_branch_is_followed_when_it_moves(hub):
    assert open_checkpoint(MODEL).revision == FIRST
    hub.commit = SECOND
    assert open_checkpoint(MODEL, weights=True).revision == SECOND


@pytest.mark.parametrize("status", [SILENT, 429, 503, 401])
@pytest.mark.parametrize(("revision", "listed"), [(None, True), (None, False), (FIRST, False)])
def test_a_cached_model_starts_when_the_hub_fails(hub, monkeypatch, caplog, status, revision, listed):
    checkpoint = open_checkpoint(MODEL, weights=True)
    if not listed:
        forget_the_listing(hub, monkeypatch)
    monkeypatch.setattr(client, "TIMEOUT_IF_CACHED", 0.1)
    hub.status = lambda path: status
    assert open_checkpoint(MODEL, revision, weights=True) == checkpoint
    assert hub.now == 0
    assert "Using the cached files" in caplog.text


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("failing", ["/", "/tree/", "/tokenizer.json", "/model.safetensors"])
def test_a_cold_start_waits_for_a_hub_that_fails_for_a_minute(hub, status, failing):
    hub.status = lambda path: status if failing in path and hub.now < 60 else 200
    (weights,) = open_checkpoint(MODEL, weights=True).weight_files()
    assert weights.read_bytes() == hub.files["model.safetensors"]
    assert 60 <= hub.now < 60 + 2 * client.LONGEST_PAUSE


def test_a_cold_start_waits_for_a_silent_hub(hub, monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT", 0.5)
    hub.status = lambda path: SILENT if hub.now == 0 else 200
    assert open_checkpoint(MODEL).revision == FIRST


def test_the_warning_of_a_failing_hub_follows_log_format(hub, tmp_path):
    hub.status = lambda path: 503
    command = [*COMMAND, "serve", MODEL, "--log-format", "json", "--port", str(free_port())]
    environment = os.environ | {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": str(tmp_path)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        lines = [server.stderr.readline() for _ in range(2)]
        server.terminate()
    fetching, warning = map(json.loads, lines)
    assert (fetching["level"], warning["level"]) == ("INFO", "WARNING")
    assert "Trying again" in warning["message"]


@pytest.mark.parametrize(("status", "waits"), [(503, True), (403, False)])
def test_a_lasting_failure_ends_in_one_line(hub, status, waits):
    hub.status = lambda path: status
    with pytest.raises(
        SetupError, match=rf"\Amodel '{MODEL}' [^\n]*cannot be downloaded[^\n]*{status}[^\n]*\Z"
    ):
        open_checkpoint(MODEL)
    assert (hub.now > 300) == waits
    assert len(hub.asked) < 40


@pytest.mark.parametrize("listed", [True, False])
def test_a_file_that_the_cache_lacks_is_fetched_even_for_a_pinned_revision(hub, monkeypatch, listed):
    lost = open_checkpoint(MODEL).folder / "generation_config.json"
    lost.unlink()
    if not listed:
        forget_the_listing(hub, monkeypatch)
    open_checkpoint(MODEL, FIRST)
    assert lost.is_file()


def test_offline_the_older_tokenizer_files_are_not_needed_but_the_others_are(hub, monkeypatch):
    folder = open_checkpoint(MODEL, weights=True).folder
    assert not (folder / "merges.txt").exists()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.asked.clear()
    checkpoint = open_checkpoint(MODEL, weights=True)
    assert Vocabulary.of(checkpoint).decode(checkpoint.load_tokenizer().encode("The cat")) == "The cat"
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(SetupError, match="offline"):
        open_checkpoint(MODEL)
    assert hub.asked == []


def test_the_older_tokenizer_files_are_fetched_if_there_is_no_other(hub):
    hub.files["vocab.json"] = hub.files.pop("tokenizer.json")
    assert {"vocab.json", "merges.txt"} < {path.name for path in open_checkpoint(MODEL).folder.iterdir()}


def test_an_adapter_on_the_hub_is_fetched_and_opens_its_base(hub, tiny_model):
    config = json.dumps({"base_model_name_or_path": str(tiny_model)})
    hub.files = {"adapter_config.json": config.encode(), "adapter_model.safetensors": b"tensors"}
    checkpoint = open_checkpoint(MODEL, FIRST)
    assert checkpoint.revision == open_checkpoint(str(tiny_model)).revision
    assert (checkpoint.adapter / "adapter_model.safetensors").read_bytes() == b"tensors"


@pytest.mark.parametrize("file", ["config.json", "hf_quant_config.json"])
def test_an_unsupported_quantization_is_refused_before_the_weights_are_downloaded(hub, file):
    method = {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}
    content = json.loads(hub.files[file]) | {"quantization_config": method} if file in hub.files else method
    hub.files[file] = json.dumps(content).encode()
    with pytest.raises(SetupError, match=f"{file}: .*'W4A8_AWQ' is not supported"):
        open_checkpoint(MODEL, weights=True)
    assert not any(path.endswith(".safetensors") for path in hub.asked)


@pytest.fixture
def gguf_hub(hub, tiny_model, tmp_path):
    source, files = shutil.copytree(tiny_model, tmp_path / "source"), tmp_path / "files"
    (files / "F32").mkdir(parents=True)
    write_gguf(source, files / "F32/tiny-F32.gguf", split_max_tensors=12)
    for name in ("tiny.bf16", "tiny-F16", "mmproj-F16", "tiny-Q4_K_M", "tiny-Q4_K_M-[imat]"):
        write_gguf(source, files / f"{name}.gguf")
    unsupported = {"blk.0.ffn_up.weight": (np.zeros((1, 66), np.uint8), Types.IQ2_XXS)}
    write_gguf(source, files / "tiny-UD-Q2_K_XL.gguf", tensors=unsupported)
    hub.files = {path.relative_to(files).as_posix(): path.read_bytes() for path in files.rglob("*.gguf")}
    hub.files[".gitattributes"] = b"*.gguf filter=lfs"
    hub.downloaded = lambda: sorted(path.name for path in hub.cache.rglob("*.gguf"))
    return hub


@pytest.mark.parametrize(
    ("tag", "names"),
    [
        ("f16", ["tiny-F16.gguf"]),
        ("BF16", ["tiny.bf16.gguf"]),
        ("F32", ["tiny-F32-00001-of-00002.gguf", "tiny-F32-00002-of-00002.gguf"]),
        ("tiny-Q4_K_M-[imat].gguf", ["tiny-Q4_K_M-[imat].gguf"]),
    ],
)
def test_a_tag_selects_a_gguf_file_which_is_downloaded_only_for_its_weights(
    gguf_hub, monkeypatch, tag, names
):
    model = f"{MODEL}:{tag}"
    checkpoint = open_checkpoint(model)
    assert Vocabulary.of(checkpoint).decode(checkpoint.load_tokenizer().encode("The cat")) == "The cat"
    assert gguf_hub.downloaded() == []
    files = open_checkpoint(model, checkpoint.revision, weights=True).weight_files()
    assert [path.name for path in files if path.is_file()] == gguf_hub.downloaded() == names
    gguf_hub.asked.clear()
    assert open_checkpoint(model, FIRST, weights=True) == checkpoint
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(model, weights=True) == checkpoint
    forget_the_listing(gguf_hub, monkeypatch)
    assert open_checkpoint(model, weights=True) == checkpoint
    assert gguf_hub.asked == []


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (":Q2_K_XL", "blk.0.ffn_up.weight' has the type IQ2_XXS"),
        (":Q8_0", r"no GGUF file for 'Q8_0'. It has: F32/tiny-F32-00001-of-00002.gguf, tiny-F16.gguf"),
        (":Q4_K_M", r"several files .* tiny-Q4_K_M-\[imat\].gguf, tiny-Q4_K_M.gguf"),
        ("", f"holds GGUF files. Name one, such as {MODEL}:F32/tiny"),
        ("/tiny-F16.gguf", "org/repo:FILE.gguf"),
    ],
)
def test_a_gguf_model_is_refused_before_the_download(gguf_hub, ending, message):
    with pytest.raises(SetupError, match=message):
        open_checkpoint(MODEL + ending, weights=True)
    assert gguf_hub.downloaded() == []


def test_a_gguf_header_is_waited_for(gguf_hub):
    gguf_hub.status = lambda path: 503 if path.endswith(".gguf") and gguf_hub.now < 60 else 200
    assert open_checkpoint(f"{MODEL}:F16").config["hidden_size"] == 48


def test_the_gguf_files_of_one_commit_have_their_own_fingerprints(gguf_hub):
    def of(tag):
        loaded = {"device": "cpu", "kernels": "", "dtype": "", "spec": None}
        return fingerprint(Settings(model=f"{MODEL}:{tag}"), open_checkpoint(f"{MODEL}:{tag}"), **loaded)

    assert of("F16") == of("tiny-F16.gguf") != of("BF16")
