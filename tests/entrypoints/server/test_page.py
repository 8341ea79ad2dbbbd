"""The built-in page in headless Chromium. What the test model cannot say comes from intercepted routes."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from offload.sizes import MIB, parse_size

BROWSERS = "chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome"
FLAGS = "gpu", "quic", "background-networking", "component-update", "sync"
CHAT = "**/v1/chat/completions"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b> &amp;"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        pytest.skip("needs Chromium or Chrome on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[f"--disable-{each}" for each in FLAGS])


@pytest.fixture
def page(browser, server):
    """Open the page. It may not call another origin, or log any error except an HTTP 400 or 401."""
    complaints, urls = [], []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.message))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(server.url)
        yield page
    assert [each for each in complaints if not re.search("status of 40[01]", each)] == []
    assert [url for url in urls if not url.startswith(f"{server.url}/")] == []


def send(page, text, route=CHAT):
    """Send a message, and return the request's body."""
    page.get_by_label("Message").fill(text)
    with page.expect_request(route) as sent:
        page.get_by_label("Message").press("Enter")
    return sent.value.post_data_json


def amend(page, **fields):
    """Add to the page's next request what it has no controls for."""
    page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | fields), times=1)


def answer(page, *chunks, route=CHAT):
    body = "".join(f"data: {each if isinstance(each, str) else json.dumps(each)}\n\n" for each in chunks)
    page.route(route, lambda each: each.fulfill(content_type="text/event-stream", body=body), times=1)


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def user(content):
    return {"role": "user", "content": content}


def test_a_stopped_reply_is_kept_and_figures_and_tiers_are_the_servers(page, server):
    amend(page, ignore_eos=True)
    send(page, MARKUP)
    expect(page.locator(".reply")).to_have_text(re.compile(r"\S+\s+\S+"))
    expect(page.locator("#activity")).to_contain_text("1 running")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".figures")).to_contain_text("stopped")
    expect(page.locator("#activity")).to_contain_text("Idle")
    partial = page.locator(".reply").text_content()
    assert page.locator(".user").text_content() == MARKUP

    amend(page, max_tokens=4, ignore_eos=True)
    said = send(page, "Go on.")["messages"]
    assert said == [user(MARKUP), {"role": "assistant", "content": partial}, user("Go on.")]
    figures = r"\([1-9]\d+ cached\) in [\d.]+ s · reply 4 tokens at [\d.]+ tokens/s · reached the length"
    expect(page.locator(".figures").last).to_have_text(re.compile(figures))

    status = page.request.get(f"{server.url}/status").json()
    expect(page.locator("#model")).to_have_text(status["model"])
    weights = parse_size(page.locator("[data-tier=cpu] dd.weights").text_content())
    assert weights == pytest.approx(status["tiers"]["cpu"]["weight_bytes"], abs=MIB)
    expect(page.locator("#tiers h3")).to_have_text(["RAM", "Disk"])


def test_reasoning_and_markup_stay_text_and_go_back_as_they_came(page):
    pieces = delta(reasoning_content=f"\n{MARKUP}"), delta(content=" <scr"), delta(content="ipt>\n")
    answer(page, *pieces, "[DONE]")
    send(page, MARKUP)
    expect(page.locator(".reply")).to_have_text("<script>")
    page.get_by_text("Reasoning").click()
    expect(page.locator(".reasoning")).to_be_visible()
    expect(page.locator(".reasoning")).to_have_text(MARKUP)
    assert page.locator("#messages :is(img, b, script)").count() == 0

    answer(page, delta(content="Half"), {"error": {"message": MARKUP}})
    reply = {"role": "assistant", "content": " <script>\n", "reasoning_content": f"\n{MARKUP}"}
    assert send(page, "More")["messages"][1] == reply
    expect(page.get_by_role("alert")).to_have_text(MARKUP)
    expect(page.locator(".reply").last).to_have_text("Half")

    page.get_by_role("button", name="New chat").click()
    answer(page, delta(content="Half"))
    assert send(page, "Again")["messages"] == [user("Again")]
    expect(page.get_by_role("alert")).to_contain_text("connection closed")


def test_a_message_that_is_refused_or_stopped_in_prefill_returns_to_the_editor(page):
    send(page, too_long := "1 " * 1500)
    expect(page.get_by_role("alert")).to_contain_text("context")
    expect(page.get_by_label("Message")).to_have_value(too_long)

    send(page, long := "1 " * 900)
    expect(page.locator(".figures")).to_have_text(re.compile(r"Reading the prompt: \d+ of 1,8\d\d tokens"))
    page.keyboard.press("Escape")
    expect(page.get_by_label("Message")).to_have_value(long)
    expect(page.locator("#messages")).to_be_empty()


def test_a_key_is_asked_for_and_a_model_without_a_template_continues_the_text(page):
    def guard(route):
        if route.request.headers.get("authorization") != "Bearer sesame":
            route.fulfill(status=401, json={"error": {"message": "No key."}})
        else:
            route.fulfill(json={"chat_template": ""} if route.request.url.endswith("props") else status)

    status = page.request.get(f"{page.url}status").json()
    page.route(re.compile("/(props|status)$"), guard)
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("refused that API key")
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Enter")

    for text, prompt in (("Once", "Once"), (" a", "Once upon a")):
        answer(page, {"choices": [{"text": " upon"}]}, "[DONE]", route="**/v1/completions")
        assert send(page, text, route="**/v1/completions")["prompt"] == prompt
        expect(page.locator(".reply").last).to_have_text("upon")
        expect(page.get_by_role("button", name="Send")).to_be_visible()
