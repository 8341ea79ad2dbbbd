"""Nothing that was typed or written is lost without a word."""

import json

from playwright.sync_api import expect

from tests.entrypoints.server.page.user import at

FILL_STORAGE = """() => {
  for (let size = 1 << 22, n = 0; size; n++) {
    try { localStorage.setItem(n, "x".repeat(size)); } catch { size >>= 1; }
  }
}"""


@at("phone")
def test_chats_and_unsent_text_survive_a_reload_new_chat_and_going_back(user, site):
    site.say("A")
    user.send("One")
    user.box.fill("unsent")
    user.press("New chat")
    expect(user.prompts).to_have_count(0)
    user.box.fill("Only a draft")
    user.reload()
    expect(user.box).to_have_value("Only a draft")
    user.expect_chats(["Only a draft", "One"])

    user.page.go_back()
    expect(user.replies).to_have_text(["A"])
    user.page.goto(f"{site.url}/health")
    user.page.go_back()
    expect(user.replies).to_have_text(["A"])
    expect(user.box).to_have_value("unsent")


@at()
def test_a_deleted_chat_comes_back_with_its_unsent_text(user, site):
    site.say("Pears")
    user.send("One")
    user.box.fill("unsent")
    user.press("New chat")
    site.say("Plums")
    user.send("Two")
    with user.panel("Chats") as chats:
        chats.get_by_label("Search chats").fill("pear")
        user.expect_chats(["One"])
        chats.get_by_label("Search chats").clear()
    user.delete_chat("One")
    user.delete_chat("Two")
    user.expect_chats([])
    assert user.page.evaluate("localStorage.length") == 0
    user.press("Undo")
    user.press("Undo")
    user.reload()
    user.expect_chats(["Two", "One"])
    expect(user.box).to_have_value("unsent")


def test_a_reload_in_mid_reply_keeps_what_had_come(user, site):
    site.say_and_pause("Half and more", 4)
    user.begin("Hi")
    expect(user.replies).to_have_text(["Half"])
    user.reload()
    expect(user.replies).to_have_text(["Half"])
    expect(user.page.locator(".ending")).to_contain_text("interrupted")
    expect(user.button("Continue")).to_be_visible()


@at()
def test_a_reply_goes_on_while_another_chat_is_open(user, site):
    going_on = site.say_and_pause("Half and more", 4)
    user.begin("One")
    expect(user.replies).to_have_text(["Half"])
    user.press("New chat")
    user.box.fill("Two")
    going_on.set()
    user.open_chat("One")
    expect(user.replies).to_have_text(["Half and more"])


@at()
def test_two_tabs_follow_each_other_and_a_collision_keeps_both_versions(user, site):
    site.say("A")
    user.send("One")
    other = user.other_tab()
    other.send("Two")
    expect(user.prompts).to_have_text(["One", "Two"])

    going_on = site.say_and_pause("Half and more", 0)
    user.begin("Three")
    expect(other.page.locator(".figures").last).to_have_text("Being written in another tab")
    with other.panel("Settings") as settings:
        settings.get_by_label("System prompt").fill("Be brief.")
    user.wait_for("Object.values(localStorage).some((text) => text.includes('Be brief.'))")
    going_on.set()
    expect(user.notices).to_contain_text("Another tab changed the same chat")
    expect(user.replies).to_have_text(["A", "A", "Half and more"])
    other.expect_chats(["One (copy)", "One"])

    user.delete_chat("One")
    expect(other.notices).to_contain_text("Another tab deleted “One”.")
    other.press("Undo")
    expect(other.page.locator("#system")).to_have_value("Be brief.")
    user.expect_chats(["One (copy)", "One"])


@at()
def test_full_storage_is_reported_and_deleting_a_chat_makes_room(user, site):
    site.say("A")
    user.send("Old " * 100)
    user.press("New chat")
    user.page.evaluate(FILL_STORAGE)
    user.send("New")
    user.box.fill("unsent")
    expect(user.notices).to_contain_text("your latest changes are not saved")
    rescued = user.download("Download")
    assert rescued["chats"][0]["turns"][0]["content"] == "A" and [*rescued["drafts"].values()] == ["unsent"]
    assert not user.page.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))")

    user.delete_chat(("Old " * 20).strip())
    expect(user.notices).not_to_contain_text("not saved")
    user.reload()
    expect(user.replies).to_have_text(["A"])
    expect(user.box).to_have_value("unsent")


@at()
def test_the_page_chats_with_storage_switched_off(user, site):
    user.page.add_init_script(
        """for (const name of ["localStorage", "sessionStorage"]) {
             Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError"); } });
           }"""
    )
    user.reload()
    site.say("A")
    user.send("Hi")
    expect(user.replies).to_have_text(["A"])
    expect(user.notices).to_contain_text("not saved")


@at()
def test_damaged_chats_are_reported_and_kept(user, site):
    site.say("A")
    user.send("Whole")
    (text,) = user.page.evaluate("Object.values(localStorage)")
    chat = json.loads(text)
    damaged = {
        "cut": text[:-9],
        "null": "null",
        "newer": json.dumps(chat | {"format": 2}),
        "turn": json.dumps(chat | {"turns": [chat["turns"][0] | {"content": 7}]}),
        "version": json.dumps(chat | {"turns": [chat["turns"][0] | {"earlier": [[]]}]}),
    }
    store = (
        "(all) => Object.entries(all).map(([id, text]) => localStorage.setItem(`offload.chat.${id}`, text))"
    )
    user.page.evaluate(store, damaged)
    user.reload()
    expect(user.notices).to_contain_text("5 saved chats cannot be read.")
    user.expect_chats(["Whole"])
    assert user.download("Download") == damaged
    user.press("Discard")
    assert user.page.evaluate("localStorage.length") == 1
    user.press("Undo")
    assert user.page.evaluate("localStorage.length") == 6
