"""Someone at the page in headless Chromium, and the server that they use."""

import contextlib
import json

from playwright.sync_api import expect

from offload.entrypoints.server.access import AccessControl
from offload.entrypoints.server.models import OfferedModel
from offload.entrypoints.server.service import Service
from offload.entrypoints.server.transport import listen
from tests.entrypoints.server import in_process
from tests.entrypoints.server.processes import wait_until

SCREENS = {
    "desktop": {"viewport": {"width": 1360, "height": 800}},
    "phone": {"viewport": {"width": 375, "height": 667}, "is_mobile": True, "has_touch": True},
}
OTHER_MACHINE = "mybox.test"  # The browser resolves it to the test's server, but does not trust it as local.
MARKUP = "<img src=x onerror=alert(1)><b>bold</b> &amp;"


def at(*widths):
    """Name the widths at which a test runs without `--full`."""

    def mark(test):
        test.usual_widths = widths
        return test

    return mark


def asked(content):
    return {"role": "user", "content": content}


def answered(content):
    return {"role": "assistant", "content": content}


class Site:
    """A server that can be stopped, and started again at the same address."""

    def __init__(self, runtime, monkeypatch):
        self._runtime = runtime
        self._patch = monkeypatch
        self._running = contextlib.ExitStack()
        self.port = 0
        monkeypatch.setattr(in_process, "listen", lambda host, _: listen(host, self.port))

    def start(self, api_key=None, others=(), idle_unload_s=None):
        self.stop()
        first = OfferedModel("reciter", lambda: contextlib.nullcontext(self._runtime))
        service = Service([first, *others], idle_unload_s)
        service.models.load_now(first)
        service.models.start()
        access = AccessControl.checked(api_key, [], [OTHER_MACHINE])
        server = in_process.InProcessServer(self._runtime, self._patch, access, service)
        self.server = self._running.enter_context(server)
        self.url = server.url
        self.port = int(self.url.rpartition(":")[2])

    def stop(self):
        self._running.close()

    def say(self, text):
        self.server.script_reply(text)

    def say_and_pause(self, text, num_sweeps):
        """Begin this reply, and return the event that lets it go on."""
        self.say(text)
        return self.server.block_sweeps(after=num_sweeps)


class User:
    def __init__(self, context, url, is_on_phone):
        self.is_on_phone = is_on_phone
        self.page = page = context.new_page()
        self.box = page.get_by_role("textbox", name="Message")
        self.prompts = page.locator(".prompt")
        self.replies = page.locator(".reply")
        self.notices = page.locator("#notices")
        self.state = page.locator("#state")
        self.visit(url)

    def visit(self, url):
        self.page.goto(url)
        expect(self.state).not_to_have_text("Connecting")

    def reload(self):
        self.page.reload()
        expect(self.state).to_have_text("Loaded")

    def other_tab(self):
        return User(self.page.context, self.page.url, self.is_on_phone)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def press(self, name):
        """Press the last button of this name."""
        self.button(name).last.click()

    def request_of(self, act):
        with self.page.expect_request("**/completions") as sent:
            act()
        return sent.value.post_data_json

    def begin(self, text):
        """Send a message, and return the request's body."""
        self.box.fill(text)
        return self.request_of(lambda: self.press("Send"))

    def send(self, text):
        body = self.begin(text)
        self.wait_for_reply()
        return body

    def wait_for_reply(self):
        expect(self.page.locator("article.writing")).to_have_count(0)

    def poll_now(self):
        self.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    @contextlib.contextmanager
    def panel(self, name):
        """Have the panel "Chats" or "Settings" in sight."""
        if self.is_on_phone:
            self.press(name)
        yield self.page.locator("#chats" if name == "Chats" else "#details")
        if self.page.get_by_role("dialog").count():
            self.press("Close")

    def expect_chats(self, titles):
        expect(self.page.locator("#chat-list a")).to_have_text(titles)

    def open_chat(self, title):
        with self.panel("Chats") as chats:
            chats.get_by_role("link", name=title).click()

    def delete_chat(self, title):
        with self.panel("Chats"):
            self.press(f"Delete “{title}”")

    def download(self, button_name):
        with self.page.expect_download() as download:
            self.press(button_name)
        return json.loads(download.value.path().read_text("utf-8"))

    def paste(self):
        self.box.clear()
        self.box.press("ControlOrMeta+v")
        return self.box.input_value()

    def wait_for(self, expression):
        """Playwright's own way of waiting needs `eval`, which the page's policy forbids."""
        wait_until(lambda: self.page.evaluate(expression), 30)
