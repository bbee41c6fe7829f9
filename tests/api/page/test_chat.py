"""The page in Chromium. What it shows is compared with what the API gives a plain client."""

import json
import math
import os
import subprocess

import pytest
from selenium.webdriver import Keys

from tests.api.client import CHAT, user
from tests.api.page.conftest import CONTEXT, DEFAULT_LENGTH, KEY
from tests.api.page.relay import PREFIX

MARKUP = "<img src=x onerror=alert(1)> **b** &amp;\n  第😀🙂"
WRITES_MARKUP = {"structured_outputs": {"choice": [MARKUP]}, "ignore_eos": False, "reasoning_effort": "none"}


def identical(count):
    return f"Identical. The replay has the same {count} tokens and probabilities, bit for bit."


def expected(client, messages="Hello", **fields):
    return client.chat(messages, **{"temperature": None} | fields)


def test_a_conversation_with_every_setting(tab, client, relay):
    sampling = {"top_p": 0.95, "top_k": 50, "min_p": 0.001, "repetition_penalty": 1.2, "max_tokens": 12}
    sampling |= {"seed": 2**64 - 1, "reasoning_effort": "low", "reasoning_max_tokens": 5}
    tab.say("Hello", system="Be brief.", temperature=" 0,9", **sampling)
    sampling["temperature"] = 0.9
    assert relay.bodies[0].items() >= sampling.items()
    messages = [{"role": "system", "content": "Be brief."}, *user("Hello")]
    first = client.chat(messages, **sampling)
    assert first.text
    assert (tab.text(".reasoning p"), tab.text(".text")) == (first.reasoning.strip(), first.text)
    assert tab.each("dd") == [str(2**64 - 1), first.envelopes[0]["system_fingerprint"], "12"]
    assert tab.text("#model") == "team/tiny"

    tab.say("And?")
    messages += [{"role": "assistant", "content": first.text, "reasoning": first.reasoning}, *user("And?")]
    assert tab.text(".text") == client.chat(messages, **sampling).text
    assert tab.each("article:first-child button", "it.checkVisibility() && it.name").count(False) == 3

    tab.click("new-chat")
    tab.say("Anew", system="")
    assert (tab.each(".question"), relay.bodies[-1]["messages"]) == (["Anew"], user("Anew"))


def test_replay_keeps_the_random_seed_and_settings_and_retry_takes_new_ones(tab, client, relay):
    tab.say()
    seed = int(tab.text(".seed"))
    assert tab.text(".text") == expected(client, seed=seed).text
    tab.fill(max_tokens=3)
    assert tab.replay() == identical(DEFAULT_LENGTH)
    assert relay.bodies[-1] == relay.bodies[0] | {"seed": seed}
    tab.click("retry")
    assert tab.each(".count") == ["3"]
    assert int(tab.text(".seed")) != seed


def test_replay_notices_other_tokens_fewer_or_more(tab, client, relay):
    tab.say(seed=7)
    for change, position in [({"seed": 8}, 1), ({"max_tokens": 5}, 6), ({"max_tokens": 30}, 21)]:
        relay.extra_fields = change
        assert tab.replay() == f"The replay differs from token {position} on."
        assert tab.text(".other-reply") == expected(client, seed=7).text


def test_replay_compares_the_probabilities_too(tab, relay):
    relay.extra_fields = {"allowed_token_ids": [70]}
    tab.say()
    relay.extra_fields |= {"messages": user("Another prompt")}
    assert tab.replay() == "The replay differs from token 1 on."
    assert tab.text(".other-reply") == tab.text(".text")


def test_a_stopped_reply_continues_as_if_it_had_not_been(tab, client, relay):
    whole = expected(client, seed=7)
    relay.interrupt(after_events=4)
    tab.start(seed=7)
    tab.wait(lambda: tab.text(".count") == "4")
    assert tab.text("#send") == "Stop"
    assert 0 < len(tab.text(".text")) < len(whole.text)
    tab.press(Keys.ESCAPE)
    tab.wait(lambda: relay.client_left)
    assert tab.text(".ending") == "Stopped."
    assert tab.replay() == identical(4)
    tab.click("continue")
    assert relay.bodies[-1]["completion_token_ids"] == whole.token_ids[:4]
    assert (tab.text(".text"), tab.text(".verdict")) == (whole.text, "")


@pytest.mark.parametrize(
    ("ending", "shown"),
    [
        (b'data: {"error": {"message": "No replica is left."}}\n\n', "No replica is left."),
        (b'data: {"choi', "The connection to the server was lost."),
    ],
)
def test_a_broken_stream_says_why_and_can_be_continued(tab, client, relay, ending, shown):
    relay.interrupt(3, ending)
    tab.say(seed=7)
    assert (tab.text(".count"), tab.text("article .error")) == ("3", shown)
    relay.interrupt(1, ending)
    assert tab.replay() == shown
    tab.click("continue")
    assert (tab.text(".text"), tab.text("article .error")) == (expected(client, seed=7).text, "")


def test_markup_stays_text_and_a_cut_inside_a_character_heals(tab, client, relay):
    relay.extra_fields = WRITES_MARKUP
    length = len(expected(client, MARKUP, seed=7, max_tokens=100).token_ids)
    tab.say(MARKUP, seed=7, max_tokens=length - 2)
    assert (tab.text(".text"), tab.text(".ending")) == (MARKUP[:-1] + "\ufffd", "Cut off at the token limit.")
    tab.click("continue")
    assert (tab.text(".question"), tab.text(".text"), tab.text(".ending")) == (MARKUP, MARKUP, "")
    assert tab.buttons() == ["edit", "replay", "retry", "curl"]
    tab.click("show-tokens")
    assert tab.text(".tokens") == f"<think></think>{MARKUP}<|im_end|>"
    assert tab.each("main img") == []


def test_a_reply_continued_past_its_reasoning_budget_still_replays(tab, client):
    tab.say(seed=3, reasoning_effort="low", max_tokens=10)
    tab.click("continue")
    tab.click("continue")
    whole = expected(client, seed=3, reasoning_effort="low", max_tokens=30, reasoning_max_tokens=8)
    assert whole.details["reasoning_capped"]
    assert (tab.text(".reasoning p"), tab.text(".text")) == (whole.reasoning.strip(), whole.text)
    assert tab.replay() == identical(30)


def test_a_full_context_offers_no_continue_and_the_next_message_is_not_lost(tab):
    tab.say(max_tokens=CONTEXT, seed=7)
    assert tab.text(".ending") == "Cut off: the context is full."
    assert "continue" not in tab.buttons()
    tab.say("More")
    assert "prompt is too long" in tab.text("article .error")
    tab.fill(message="A draft")
    tab.click("edit")
    assert (tab.each(".question"), tab.each("#message", "it.value")) == (["Hello"], ["More\n\nA draft"])


def test_tokens_show_their_probabilities_and_alternatives(tab, client):
    entries = expected(client, seed=7, logprobs=True, top_logprobs=5).logprobs["content"]
    tab.say(seed=7)
    tab.click("show-tokens")
    assert tab.text(".text") == ""
    chances = [math.exp(entry["logprob"]) for entry in entries]
    bands = [sum(chance < edge for edge in (0.8, 0.4, 0.15, 0.03)) for chance in chances]
    assert tab.each(".tokens span", "Number(it.dataset.band)") == bands
    colours = tab.each(".tokens span", "getComputedStyle(it).backgroundColor")
    assert len(set(colours)) == len(set(bands)) > 1

    tab.find(".tokens span:first-child").click()
    tab.press(Keys.END, Keys.ARROW_LEFT)
    shown = [float(text.strip("<%")) for text in tab.each("#inspector span")]
    likeliest = [100 * math.exp(other["logprob"]) for other in entries[-2]["top_logprobs"]]
    assert shown[:5] == pytest.approx(likeliest, abs=0.051)
    assert tab.each("#inspector [aria-current=true] code") == [entries[-2]["token"].replace(" ", "·")]
    tab.press(Keys.ESCAPE)
    assert tab.text("#inspector") == ""


def test_a_wrong_setting_is_refused_in_the_servers_words(tab, client, relay):
    for field, value in {"top_p": 7, "max_tokens": "1,000", "seed": "1.5"}.items():
        tab.say("Refused", **{field: value})
        refusal = client.refusal(CHAT, {"messages": user("Refused"), field: value})
        assert tab.text("article .error") == refusal["message"]
        assert tab.each("[aria-invalid=true]", "it.name") == [field]
        tab.fill(**{field: ""})
    assert tab.buttons() == ["edit", "retry", "curl"]
    tab.say("Answered")
    assert relay.bodies[-1]["messages"] == user("Answered")


def test_the_key_is_asked_for_and_curl_repeats_the_reply_without_showing_it(
    blank_tab, guarded_server, stranger
):
    tab, key = blank_tab, "clé-第五"
    tab.driver.get(guarded_server.url + PREFIX)
    tab.enter_key("wrong")
    tab.wait(lambda: tab.each("#server-error.notice") == [])
    assert tab.text("#server-error") == stranger.refusal("/v1/models", None, 401)["message"]
    tab.enter_key(key)
    tab.wait(lambda: tab.focused() == "message")
    question = 'It\'s "seed": 1 `id` $HOME \\\nJSON\n😀'
    tab.say(question, top_k=0, seed=2**63 + 1, max_tokens=4)
    tab.click("continue")

    tab.driver.set_permissions("clipboard-read", "granted")
    tab.find("[name=curl]").click()
    tab.wait(lambda: tab.text("figcaption") == "Copied to the clipboard.")
    command = tab.driver.execute_script("return navigator.clipboard.readText()")
    assert f"{PREFIX}/v1/chat/completions" in command
    assert key not in command
    result = subprocess.run(["sh", "-c", command], env=os.environ | {"API_KEY": KEY}, capture_output=True)
    assert json.loads(result.stdout)["choices"][0]["message"]["content"] == tab.text(".text")
    assert guarded_server.relay.bodies[-1]["messages"] == user(question)


def test_without_a_clipboard_the_command_is_selected(tab):
    tab.driver.execute_script("delete Navigator.prototype.clipboard")  # as on plain HTTP
    tab.say()
    tab.click("curl")
    selected = tab.driver.execute_script("return getSelection().toString()")
    assert selected.strip() == tab.text(".curl pre").strip()
    assert "Authorization" not in selected


def test_a_server_that_changed_asks_for_its_key_and_is_named_as_the_cause(
    tab, relay, guarded_server, monkeypatch
):
    tab.say(seed=7)
    monkeypatch.setattr(relay, "app", guarded_server.relay.app)
    assert "API key" in tab.replay()
    tab.enter_key(KEY)
    tab.wait(lambda: tab.text("#key-form") == "")
    verdict = tab.replay()
    tab.click("retry")
    assert verdict.endswith(f"The server has changed: its fingerprint is now {tab.text('.fingerprint')}.")


def test_the_keyboard_alone_is_enough(tab):
    assert tab.text("#key-form") == ""
    tab.press("One", Keys.SHIFT, Keys.ENTER, Keys.NULL, "two", Keys.ENTER)
    tab.wait(lambda: tab.each(".ending") == ["Cut off at the token limit."])
    assert tab.text(".question") == "One\ntwo"
    tab.press(Keys.TAB, Keys.TAB, Keys.SPACE)
    stops = []
    for _ in range(8):
        tab.press(Keys.SHIFT, Keys.TAB)
        stops.append(tab.focused())
    assert stops == ["send", "message", "curl", "retry", "replay", "continue", "tokens", "edit"]
    tab.press(Keys.TAB, Keys.TAB, Keys.TAB, Keys.ENTER)
    tab.wait(lambda: tab.text("#announcer") == identical(DEFAULT_LENGTH))
    assert tab.focused() == "replay"


def test_everything_fits_a_phone_and_the_end_stays_in_view(tab):
    tab.emulate_phone(320, 568)
    assert tab.text("#settings") == ""
    tab.find("#open-settings").click()
    tab.find("[name=max_tokens]").send_keys("60")
    tab.find("#close-settings").click()
    tab.say("w" * 40, seed=7)
    tab.wait(lambda: tab.each("#scroller", "it.scrollHeight - it.scrollTop - it.clientHeight < 1") == [True])
    assert (tab.text(".count"), tab.each("#scroller", "it.scrollTop > 0")) == ("60", [True])
    tab.find("[name=curl]").click()
    tab.find("#show-tokens").click()
    tab.find(".tokens span:not(:empty)").click()
    assert tab.text("#inspector")
    assert max(tab.each("body *:not(.tokens span)", "it.getBoundingClientRect().right")) <= 320
    assert tab.each("html, #scroller", "it.scrollWidth - it.clientWidth") == [0, 0]
