"""Sending, stopping, retrying, editing and deleting, and the settings of a chat."""

import json
import re

import pytest
from playwright.sync_api import expect

from offload.entrypoints.server.models import OfferedModel
from offload.errors import BudgetError
from tests.entrypoints.server.in_process import small_runtime
from tests.entrypoints.server.page.user import MARKUP, answered, asked, at
from tests.reciter import save_reciter

TO_END = "(({scrollHeight, scrollTop, clientHeight}) => scrollHeight - scrollTop - clientHeight)(scroller)"
THINKING_TEMPLATE = """\
{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}
<|reply|>{% if enable_thinking is false %}<think></think>{% endif %}"""


@at("phone")
def test_a_double_click_on_send_sends_once_and_a_stopped_reply_continues(user, site):
    going_on = site.say_and_pause("Half and more", 4)
    user.box.fill("Hi")
    user.button("Send").dblclick()
    expect(user.replies).to_have_text(["Half"])
    expect(user.button("Stop")).to_be_visible()
    user.press("Stop")
    expect(user.page.locator(".ending")).to_contain_text("Stopped.")
    site.server.wait_until_idle()

    site.say(" done")
    going_on.set()
    assert user.request_of(lambda: user.press("Continue"))["messages"] == [asked("Hi"), answered("Half")]
    expect(user.replies).to_have_text(["Half done"])
    assert site.server.last_prompt().endswith("<|reply|>Half")
    expect(user.page.locator(".figures")).to_have_text(re.compile(r"\d tokens at .* prompt of \d+"))


@at()
def test_the_keyboard_is_enough_and_a_screen_reader_hears_the_reply(user, site):
    going_on = site.say_and_pause("Yes.", 0)
    user.box.fill("One")
    user.box.press("Shift+Enter")
    user.page.keyboard.type("two")
    send_key = "Control+Enter" if user.is_on_phone else "Enter"
    assert user.request_of(lambda: user.box.press(send_key))["messages"] == [asked("One\ntwo")]
    user.page.keyboard.press("Escape")
    user.button("Try again").focus()
    going_on.set()
    user.page.keyboard.press("Enter")
    expect(user.page.locator("#announcer")).to_have_text("Yes.")

    user.button("Edit your text").press("Enter")
    expect(user.page.get_by_label("Edited text").first).to_be_focused()
    user.page.keyboard.press("Escape")
    expect(user.button("Edit your text")).to_be_focused()
    controls = re.findall(r"- (?:button|textbox|link|slider)(.*)", user.page.locator("body").aria_snapshot())
    assert controls and all(each.startswith(' "') for each in controls)


@at()
def test_prefill_and_cached_tokens_are_shown(user, site):
    figures = user.page.locator(".figures").last
    site.say("A")
    user.send(("p" if user.is_on_phone else "d") * 100)  # Both widths share the model's prefix cache.
    going_on = site.server.block_sweeps()
    user.begin("b" * 100)
    expect(figures).to_have_text(re.compile(r"Reading the prompt: 1\d\d of 2\d\d tokens · 1\d\d cached"))
    going_on.set()
    expect(figures).to_have_text(re.compile(r"prompt of 2\d\d \(1\d\d cached\) in [\d.]+ s"))


@pytest.mark.parametrize(
    ("last_events", "shown"),
    [
        ([{"error": {"message": MARKUP}}], f"The server said: {MARKUP}"),
        ([], "The reply was interrupted."),
        ([{"choices": [{"finish_reason": "length"}]}, "[DONE]"], "The reply reached its length limit."),
    ],
    ids=["error", "closed", "length"],
)
@at()
def test_a_reply_that_ends_early_is_kept_and_says_why(user, last_events, shown):
    events = [{"choices": [{"delta": {"content": "Half"}}]}, *last_events]
    body = "".join(f"data: {each if isinstance(each, str) else json.dumps(each)}\n\n" for each in events)
    user.page.route(
        "**/completions", lambda route: route.fulfill(content_type="text/event-stream", body=body)
    )
    user.send("Hi")
    expect(user.page.locator(".ending p")).to_have_text(shown)
    expect(user.replies).to_have_text(["Half"])


def test_reasoning_and_users_text_stay_text_and_go_back_as_they_came(user, site):
    site.say(f"<think>{MARKUP}</think>Fine.")
    user.send(MARKUP)
    expect(user.prompts).to_have_text([MARKUP])
    user.expect_chats([MARKUP])
    expect(user.page.locator(".reasoning")).to_be_hidden()
    user.page.get_by_text("Reasoning").click()
    expect(user.page.locator(".reasoning")).to_be_visible()
    expect(user.page.locator(".reasoning")).to_have_text(MARKUP)
    assert user.page.locator("body :is(img, b)").count() == 0
    assert user.send("More")["messages"][1] == answered("Fine.") | {"reasoning_content": MARKUP}


@at("phone")
def test_retrying_and_editing_keep_the_earlier_versions(user, site):
    for prompt, reply in (("One", "A"), ("Two", "B")):
        site.say(reply)
        user.send(prompt)
    site.say("C")
    assert user.request_of(lambda: user.press("Retry"))["messages"] == [
        asked("One"),
        answered("A"),
        asked("Two"),
    ]
    user.wait_for_reply()
    expect(user.replies).to_have_text(["A", "C"])

    site.say("D")
    user.button("Edit your text").first.click()
    user.page.get_by_role("textbox", name="Edited text").fill("Uno")
    user.reload()
    assert user.request_of(user.button("Send").first.click)["messages"] == [asked("Uno")]
    user.wait_for_reply()
    expect(user.replies).to_have_text(["D"])

    user.press("Earlier version")
    expect(user.replies).to_have_text(["A", "C"])
    user.press("Earlier version")
    expect(user.replies).to_have_text(["A", "B"])
    assert user.send("Three")["messages"][2:4] == [asked("Two"), answered("B")]


@at()
def test_deleting_turns_and_editing_a_reply_can_be_undone(user, site):
    site.say("A")
    for prompt in ("One", "Two", "Three"):
        user.send(prompt)
    user.button("Delete this turn").first.dblclick()
    expect(user.prompts).to_have_text(["Two", "Three"])
    user.press("Delete this turn")
    user.press("Edit the reply")
    user.page.get_by_role("textbox", name="Edited text").fill("*B*")
    user.press("Save")
    expect(user.replies.locator("em")).to_have_text(["B"])

    user.press("Undo")
    expect(user.replies).to_have_text(["A"])
    user.press("Undo")
    messages = user.send("Four")["messages"]
    assert [each["content"] for each in messages] == ["Two", "A", "Three", "A", "Four"]
    expect(user.button("Undo")).to_have_count(0)  # It would take the new turn away too.


@at()
def test_deleting_a_turn_keeps_every_other_version(user, site):
    site.say("A")
    user.send("One")
    site.say("B")
    user.press("Retry")
    user.wait_for_reply()
    site.say("C")
    user.send("Two")
    user.button("Delete this turn").first.click()
    expect(user.replies).to_have_text(["C"])
    expect(user.page.locator(".versions span")).to_have_text("2 / 2")
    user.press("Delete this turn")
    expect(user.replies).to_have_text(["A"])
    expect(user.page.locator(".versions")).to_be_hidden()


def test_a_full_context_has_a_way_on(user, site):
    site.say("Noted.")
    user.send("a" * 450)
    user.send("b" * 450)
    site.say("x" * 200)
    user.send("Go on")
    expect(user.page.locator(".ending").last).to_contain_text("The context is full.")

    site.say("Because.")
    user.send("Why?")
    body = user.request_of(lambda: user.press("Leave out older turns and go on"))
    expect(user.replies.last).to_have_text("Because.")
    user.wait_for_reply()
    assert len(body["messages"]) == 7 and site.server.last_prompt().startswith("user: Go on")
    expect(user.page.locator(".cut:visible")).to_contain_text("no longer sees")
    assert user.prompts.count() == 4

    user.send("c" * 1100)
    user.press("Leave out older turns and go on")
    expect(user.page.locator(".ending").last).to_contain_text("alone is too long")
    assert [each["content"] for each in user.send("Hm")["messages"][::2]] == ["Go on", "Why?", "Hm"]
    user.press("Include it again")
    assert user.send("All")["messages"][0] == asked("a" * 450)


@at()
def test_typing_does_not_push_a_streaming_reply_out_of_sight(user, site):
    going_on = site.say_and_pause("".join(f"{line}\n\n" for line in range(10, 70)), 120)
    user.begin("Count")
    expect(user.replies).to_contain_text("39")
    user.box.click()
    for line in ("one", "two", "three", "four"):
        user.page.keyboard.type(line)
        user.page.keyboard.press("Enter" if user.is_on_phone else "Shift+Enter")
    expect(user.box).to_have_value("one\ntwo\nthree\nfour\n")
    going_on.set()
    expect(user.replies.get_by_text("69")).to_be_in_viewport(ratio=1)
    user.wait_for(f"{TO_END} < 2")


@at()
def test_a_reader_who_scrolls_up_is_left_there(user, site):
    going_on = site.say_and_pause("".join(f"{line}\n\n" for line in range(10, 70)), 120)
    user.begin("Count")
    expect(user.replies.get_by_text("39")).to_be_in_viewport()
    user.page.evaluate("scroller.scrollTop = 0")
    expect(user.button("Go to the end")).to_be_visible()
    going_on.set()
    expect(user.replies).to_contain_text("69")
    expect(user.prompts).to_be_in_viewport()
    user.press("Go to the end")
    expect(user.replies.get_by_text("69")).to_be_in_viewport()


@at()
def test_the_system_prompt_and_temperature_belong_to_their_chat(user, site):
    site.say("A")
    with user.panel("Settings") as settings:
        expect(settings).to_contain_text("0 (default)")
        settings.get_by_label("System prompt").fill("Be brief.")
        settings.get_by_role("slider", name="Temperature").fill("0.35")
        settings.get_by_label("Name").fill("Short")
    user.reload()
    body = user.send("Hi")
    system = {"role": "system", "content": "Be brief."}
    assert (body["messages"], body["temperature"]) == ([system, asked("Hi")], 0.35)
    user.expect_chats(["Short"])
    with user.panel("Settings"):
        assert user.download("Export as JSON") == {"messages": [system, asked("Hi"), answered("A")]}
        user.press("Reset the temperature")
    assert "temperature" not in user.send("Again")
    user.press("New chat")
    assert user.send("Hi")["messages"] == [asked("Hi")]


def offer(name, tmp_path, template):
    (folder := tmp_path / name).mkdir()
    save_reciter(folder, template)
    return OfferedModel(name, lambda: small_runtime(folder))


@at("phone")
def test_the_picker_loads_a_model_and_thinking_follows_what_it_can_do(user, site, tmp_path):
    site.start(others=[offer("thinker", tmp_path, THINKING_TEMPLATE)])
    user.reload()
    picker, thinking = user.page.get_by_label("Model", exact=True), user.page.get_by_label("Thinking")
    expect(picker.locator("option")).to_have_text(["reciter", "thinker"])
    expect(thinking).to_be_hidden()

    picker.select_option("thinker")
    expect(user.state).to_have_text("Not loaded")
    expect(user.page.locator("#glance")).to_be_hidden()
    expect(user.page.locator("#limit")).to_contain_text("This shows reciter, which is loaded now.")
    thinking.select_option("Off")
    body = user.send("Hi")
    assert (body["model"], body["enable_thinking"]) == ("thinker", False)
    assert site.server.last_prompt().endswith("<think></think>")
    user.reload()
    expect(thinking.locator("option")).to_have_text(["Default", "Off", "On"])
    picker.select_option("reciter")
    expect(user.page.locator(".figures")).to_contain_text("thinker")
    assert user.page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.full
def test_a_model_without_a_template_continues_text_and_one_that_fails_says_why(user, site, tmp_path):
    def fail():
        raise BudgetError(f"It does not fit. {MARKUP[:5]}")

    site.start(others=[offer("base", tmp_path, None), OfferedModel("huge", fail)])
    user.reload()
    picker = user.page.get_by_label("Model", exact=True)
    picker.select_option("huge")
    site.say(" upon")
    user.send("Once")
    expect(user.page.locator(".ending")).to_contain_text("It does not fit. <img")
    picker.select_option("base")
    user.press("Try again")
    expect(user.replies).to_have_text("upon")
    user.wait_for_reply()
    assert user.send(" a")["prompt"] == "Once upon a"
    user.send("a" * 900)  # Less is left of the context than a continuation may take.
    expect(user.replies.last).to_have_text("upon")
