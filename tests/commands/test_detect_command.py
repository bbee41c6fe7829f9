import gzip
import json
import subprocess
import sys
import unicodedata

import msgspec
import pytest

from sameseed.commands.detect import detect
from sameseed.core.errors import RequestError, SetupError
from sameseed.core.watermark import detect_watermark
from sameseed.core.watermark.files import read_reply
from tests.support.replies import HUB_NAMES, marked_reply

TEXT = "“Un café,” she said to the waiter.\n\nHe brought it — and then the bill, which was 3 €."
CHINESE = "第五项修炼是一本书。\n它讲学习型组织。"


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("text", [TEXT, "A" + TEXT, TEXT + "\n"])
def test_text_in_any_ordinary_form(encoding, newline, text):
    assert read_reply(text.replace("\n", newline).encode(encoding), "auto", None) == text.rstrip()


def test_decomposed_accents_and_no_break_spaces_are_undone():
    pasted = unicodedata.normalize("NFD", TEXT).replace(" ", "\xa0")
    assert read_reply(pasted.encode(), "auto", None) == TEXT


def test_the_end_of_file_mark_of_dos_is_dropped():
    assert read_reply(TEXT.encode() + b"\x1a", "auto", None) == TEXT


def test_another_encoding_must_be_named():
    with pytest.raises(RequestError, match="--encoding"):
        read_reply(CHINESE.encode("gbk"), "auto", None)
    assert read_reply(CHINESE.encode("gbk"), "auto", "gbk") == CHINESE


@pytest.mark.parametrize(
    "content",
    [
        "[1, 20, 3]",
        "1 20 3\n",
        "1,20,3",
        "1\r\n20\r\n3",
        '["1", "20", "3",]',
        '{"prompt_token_ids": [7], "choices": [{"text": "Hi", "token_ids": [1, 20, 3]}]}',
        "```json\n// ids\n[1.0, 20, 3]\n```",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_ids_in_any_ordinary_form(content, encoding):
    assert read_reply(content.encode(encoding), "auto", None) == [1, 20, 3]
    assert read_reply(content.encode(encoding), "text", None) == content.replace("\r", "").strip()


@pytest.mark.parametrize(
    ("data", "read_as", "reason"),
    [
        (b" \n", "auto", "empty"),
        (b"[1, -2]", "auto", "'-2' is not a token id"),
        (b"[1, 2.5]", "auto", "'2.5' is not a token id"),
        (b"[[1], [2]]", "auto", "not a token id"),
        (b"[1, 2", "auto", "not a token id"),
        (b"[]", "auto", "not a token id"),
        (b"1 two", "ids", "'two' is not a token id"),
        (b'{"token_ids": null}', "auto", "'null' is not a token id"),
        (b'{"token_ids": [1, 2', "auto", "not a token id"),
        (b'[{"token_ids": [1]}, {"token_ids": [2]}]', "auto", "one reply at a time"),
        (b"[1, NaN, 3]", "auto", "'NaN' is not a token id"),
        (gzip.compress(TEXT.encode(), mtime=0), "auto", "not Unicode text"),
    ],
)
def test_unreadable_files(data, read_as, reason):
    with pytest.raises(RequestError, match=reason):
        read_reply(data, read_as, None)


def test_text_with_the_settings_of_a_server(tmp_path, key_file, capsys):
    settings = {"model": HUB_NAMES["gpt2"], "watermark_key_file": key_file, "watermark_context_width": 2}
    (tmp_path / "server.yaml").write_text(json.dumps(settings))
    (tmp_path / "reply.txt").write_text(TEXT, "utf-16")
    detect(str(tmp_path / "reply.txt"), config=tmp_path / "server.yaml")
    assert json.loads(capsys.readouterr().out) == msgspec.to_builtins(detect_watermark(TEXT, **settings))


@pytest.mark.parametrize(("name", "reason"), [("reply.txt", "--model"), ("gone.txt", "No such file")])
def test_failures_name_the_file(tmp_path, key_file, name, reason):
    (tmp_path / "reply.txt").write_text("Some text.")
    with pytest.raises(SetupError, match=f"{name}.*{reason}"):
        detect(str(tmp_path / name), watermark_key_file=key_file)


def test_the_command_reads_standard_input(key_file):
    def run(*flags):
        command = [sys.executable, "-c", "from sameseed.cli import main; main()", "detect", "-", *flags]
        return subprocess.run(
            command, input=str(marked_reply(42, range(999), 40)), capture_output=True, text=True
        )

    found = json.loads(run("--watermark-key-file", key_file).stdout)
    assert (found["is_watermarked"], found["num_scored_tokens"]) == (True, 40)
    refused = run()
    assert (refused.returncode != 0, refused.stdout, len(refused.stderr.splitlines())) == (True, "", 1)
    assert "watermark_key_file" in refused.stderr
