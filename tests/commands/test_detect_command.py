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
from sameseed.core.watermark.files import read_replies
from tests.support.replies import HUB_NAMES, marked_reply

TEXT = "“Un café,” she said to the waiter.\n\nHe brought it — and then the bill, which was 3 €."
CHINESE = "第五项修炼是一本书。\n它讲学习型组织。"


def read_reply(data, read_as, encoding):
    (record,) = read_replies(data, read_as, encoding)
    return record.reply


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
        (b'[{"token_ids": [1]}, {"token_ids": [2]}', "auto", "each reply a line of JSONL"),
        (b'{"text": "a"}\n\n{"text": "b', "auto", "line 3 is not a JSON record"),
        (
            b'{"reply": "a"}\n{"reply": "b"}',
            "auto",
            "no line has any of the fields token_ids.*--read-as text",
        ),
        (b"[1, 2]\n[1, -2]", "auto", "line 2: '-2' is not a token id"),
        (b'[1, 2]\n{"text": "a"}', "ids", "line 2: it has text, but no token_ids"),
        (b"[1, NaN, 3]", "auto", "'NaN' is not a token id"),
        (gzip.compress(TEXT.encode(), mtime=0), "auto", "not Unicode text"),
    ],
)
def test_unreadable_files(data, read_as, reason):
    with pytest.raises(RequestError, match=reason):
        read_reply(data, read_as, None)


@pytest.mark.parametrize(
    "record",
    [
        lambda text: text,
        lambda text: {"text": text, "prompt": "Hi"},
        lambda text: {"choices": [{"text": text, "token_ids": None}]},
        lambda text: {"response": {"body": {"choices": [{"message": {"content": text}}]}}, "error": None},
        lambda text: {
            "text": {"format": {}},
            "output": [{"content": [{"type": "output_text", "text": text}]}],
        },
        lambda text: {"text_output": text},
    ],
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n\r\n")])
def test_each_line_of_jsonl_is_a_reply(record, encoding, newline):
    texts = [TEXT, "One\u2028line"]
    data = "".join(json.dumps(record(text), ensure_ascii=False) + newline for text in texts).encode(encoding)
    assert [each.reply for each in read_replies(data, "auto", None)] == texts
    assert len(read_replies(data, "text", None)) == 1


@pytest.mark.parametrize(
    "reply",
    [
        '{"city": "Paris"}',
        '["a", "b"]',
        '"Hi"',
        '{"a": 1}\nIt has one key.',
        'Here:\n{"text": "a"}',
        "# A title",
    ],
)
def test_a_reply_that_is_itself_json_is_text(reply):
    assert read_reply(reply.encode(), "auto", None) == reply


def test_the_items_of_an_array_are_replies_too():
    data = json.dumps([{"custom_id": "a", "token_ids": [1]}, {"text": "b"}], indent=2).encode()
    found = [(record.place, record.reply) for record in read_replies(data, "auto", None)]
    assert found == [({"item": 0, "custom_id": "a"}, [1]), ({"item": 1}, "b")]


def test_a_batch_output_gets_a_result_for_each_choice(tmp_path, key_file, capsys):
    marked, plain = marked_reply(42, range(999), 40), list(range(40))
    bodies = {
        "one": {"choices": [{"text": "ignored", "token_ids": marked}]},
        "failed": {"error": {"message": "Too long."}},
        "two": {"choices": [{"token_ids": plain}, {"message": {"content": None}}, {"token_ids": marked}]},
    }
    lines = [json.dumps({"custom_id": name, "response": {"body": body}}) for name, body in bodies.items()]
    (tmp_path / "results.jsonl").write_text("\n".join(lines))
    detect(str(tmp_path / "results.jsonl"), watermark_key_file=key_file)
    yes, no = (
        msgspec.to_builtins(detect_watermark(ids, watermark_key_file=key_file)) for ids in (marked, plain)
    )
    neither = {"error": "It has neither text nor token ids."}
    assert (yes["is_watermarked"], no["is_watermarked"]) == (True, False)
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == [
        {"line": 1, "custom_id": "one"} | yes,
        {"line": 2, "custom_id": "failed"} | neither,
        {"line": 3, "custom_id": "two", "choice": 0} | no,
        {"line": 3, "custom_id": "two", "choice": 1} | neither,
        {"line": 3, "custom_id": "two", "choice": 2} | yes,
    ]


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
