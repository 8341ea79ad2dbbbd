"""Markdown on the page."""

import json

import pytest
from playwright.sync_api import expect

from tests.entrypoints.server.page.user import MARKUP, OTHER_MACHINE, at

CODE = 'def f(x):\n\treturn "<b>" + x  # ' + "long " * 40
# The icon that confirms a copy may be gone before a busy machine looks.
RECORD_ICONS = """(use) => {
  const seen = (window.icons = []);
  new MutationObserver(() => seen.push(use.getAttribute("href"))).observe(use, { attributes: true });
}"""
# It shows a text a few characters at a time, and then in one piece. Timers do not wait meanwhile.
GROW = """async ([text, step]) => {
  const { MarkdownView } = await import("./markdown.js");
  const wait = setTimeout;
  window.setTimeout = (act, ms) => wait(act, ms < 1000 ? 0 : ms);
  const parse = MarkdownView.prototype.parse;
  const show = (view, part) => new Promise((resolve, reject) => {
    wait(() => reject(new Error("It was never parsed.")), 30_000);
    view.parse = () => parse.call(view).then(resolve);
    view.show(part);
  });
  const [grown, whole] = [0, 1].map(() => document.createElement("div"));
  const view = new MarkdownView(grown);
  for (let end = step; end < text.length + step; end += step) {
    if (text[end - 1] !== "\\r") await show(view, text.slice(0, end)); // Its "\\n" would add nothing.
  }
  await show(new MarkdownView(whole), text);
  return [grown.innerHTML, whole.innerHTML];
}"""


def edit_reply(user, text):
    """Give the page a longer reply than the test's model can write."""
    user.press("Edit the reply")
    # Playwright's `fill` lays the field out again for each line.
    put = "(field, text) => { field.value = text; field.dispatchEvent(new Event('input')); }"
    user.page.get_by_role("textbox", name="Edited text").evaluate(put, text)
    user.press("Save")


@pytest.mark.parametrize("host", [pytest.param("127.0.0.1", marks=pytest.mark.full), OTHER_MACHINE])
@at("phone")
def test_code_has_its_own_font_and_can_be_copied_even_over_plain_http(user, site, host):
    user.visit(f"http://{host}:{site.port}/?again")
    assert user.page.evaluate("isSecureContext") == (host != OTHER_MACHINE)
    site.say(reply := f"Here:\n\n```python\n{CODE}\n```\n\n| a | b |\n|---|--:|\n| 1 | 2 |\n\n3. x\n4. `y`")
    user.send("Code, please")
    expect(user.replies.locator("ol li[value]")).to_have_text(["x", "y"])
    expect(user.replies.locator("td").last).to_have_css("text-align", "right")
    assert "```" not in user.replies.inner_text()
    assert "monospace" in user.replies.locator("pre code").evaluate("(e) => getComputedStyle(e).fontFamily")
    assert user.page.evaluate("scroller.scrollWidth <= scroller.clientWidth")

    for button, text in (("Copy the code", CODE), ("Copy the reply", reply)):
        user.button(button).locator("use").evaluate(RECORD_ICONS)
        user.press(button)
        user.wait_for("icons.includes('#icon-done')")
        assert user.paste() == text


def test_a_reply_cannot_become_markup_run_a_script_or_load_an_image(user, site):
    image = f"{site.url}/seen.png"
    site.say(
        f"{MARKUP[:-6]}\n\n<script>alert(1)</script>\n\n![cat]({image}) [a](javascript:alert(1)) "
        '[b](data:image/png;base64,AA) [c](/health) [d](https://example.com/"onclick=x)\n\n'
        '```"><img src=x>\n</code><img src=x>\n```\n\nEnd'
    )
    urls = []
    user.page.on("request", lambda request: urls.append(request.url))
    user.send("Hi")
    expect(user.replies.locator(".markdown > p").last).to_have_text("End")
    expect(user.replies).to_contain_text(f"{MARKUP[:-6]}<script>alert(1)</script>Image: cat")
    links = user.replies.locator("a").evaluate_all("(all) => all.map((a) => [a.href, a.rel])")
    assert links == [[url, "noopener noreferrer"] for url in (image, "https://example.com/%22onclick=x")]
    assert user.replies.locator("img, script, b, [onclick]").count() == 0 and image not in urls
    assert site.server.get("/")[1]["x-dns-prefetch-control"] == "off"


@at()
def test_numbers_and_links_are_shown_as_they_were_written(user, site):
    site.say('3. c\n2. b\n1. a\n\n[](http://a.b/ "Tip") ![](c.png)\n\n123456789.')
    user.send("Hi")
    items = user.replies.locator("li")
    expect(items).to_have_count(4)
    assert items.evaluate_all("(all) => all.map((item) => item.value)") == [3, 2, 1, 123456789]
    expect(user.replies.locator(".markdown > p")).to_have_text("http://a.b/ Image: (c.png)")
    expect(user.replies.locator("a")).to_have_attribute("title", "http://a.b/ · Tip")
    # A number hangs to the left of its item, where the edge of the conversation would cut it off.
    number_fits = """(item) => {
      const context = new OffscreenCanvas(1, 1).getContext("2d");
      context.font = getComputedStyle(item).font;
      return context.measureText(`${item.value}.`).width <= item.offsetLeft - item.parentNode.offsetLeft;
    }"""
    assert items.last.evaluate(number_fits)


@at()
def test_a_text_that_grows_ends_as_the_whole_text_does(user):
    text = (
        "A\n#no\n\n1. a\n\n22. b\n\n   c\n\nT\n---\n\n```\nx\n\n\ny\n```\n\nP\na|b\n-|-\n😀|2\r\n\r\n"
        "> q\nlazy\n\n    code\n\n    more\n\n**b** [l](http://a.b)"
    )
    grown, whole = user.page.evaluate(GROW, [text, 1])
    assert grown == whole and "<table>" in whole


@at()
def test_a_long_reply_is_not_parsed_again_as_it_grows(user):
    sent = []
    user.page.on("request", lambda each: each.url.endswith("markdown") and sent.append(each.post_data))
    text = "".join(f"Paragraph *{number}* of many.\n\n" for number in range(200))
    grown, whole = user.page.evaluate(GROW, [text, 250])
    assert grown == whole and whole.count("<em>") == 200
    assert sum(len(json.loads(each)["text"]) for each in sent[:-1]) < 1.5 * len(text)


@at()
def test_a_huge_reply_is_parsed_in_steps_and_what_the_server_refuses_stays_text(user, site):
    site.say("A")
    user.send("Hi")
    code = "x = 1  # 😀\n" * 2000
    edit_reply(user, f"```\n{code}```\n\n" + "Some *words*.\n\n" * 1000 + "**End**")
    expect(user.replies.locator("strong")).to_have_text("End")
    assert user.replies.locator("pre").text_content() == code.rstrip()
    assert user.replies.locator("em").count() == 1000
    user.press("Copy the code")
    expect(user.page.locator("#announcer")).to_have_text("Copied")
    assert user.paste() == code.rstrip()
    user.box.clear()

    with user.page.expect_response(lambda response: response.status == 413):
        edit_reply(user, deep := "> " * 200 + "deep")
    expect(user.replies).to_have_text(deep)
