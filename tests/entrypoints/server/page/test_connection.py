"""What the page says of the server: its tiers, its key, and its absence."""

import re
import signal

import pytest
from playwright.sync_api import expect

from offload.sizes import MIB, parse_size
from tests.entrypoints.server.page.user import at
from tests.entrypoints.server.processes import SMOL, ServerProcess


def tier(budget, weights, cache):
    return {
        "budget_bytes": budget and budget * MIB,
        "weight_bytes": weights * MIB,
        "cache_bytes": cache * MIB,
    }


@at("phone")
def test_the_tiers_have_one_scale_and_name_their_total(user, site):
    with user.panel("Settings") as details:
        expect(details.locator("#tiers .cpu .share")).to_contain_text("100%")
        expect(details).to_contain_text("limit on speed is the CPU")

    tiers = {"gpu": tier(8000, 91, 20), "cpu": tier(500, 164, 0), "disk": tier(None, 145, 0)}
    status = site.server.get("/status")[2] | {"tiers": tiers, "limit": "disk"}
    user.page.route("**/status", lambda route: route.fulfill(json=status))
    user.poll_now()
    if user.is_on_phone:
        glance = user.page.get_by_role("button", name="Where the model is")
        expect(glance.locator(".legend span")).to_have_text(["GPU 23%", "RAM 41%", "Disk 36%"])
    with user.panel("Settings") as details:
        expect(details.get_by_role("heading", name="Where the model is")).to_be_visible()
        expect(details.locator(".share")).to_have_text(["23% · 91.0 MiB", "41% · 164 MiB", "36% · 145 MiB"])
        expect(details).to_contain_text("of the 400 MiB of weights in reciter")
        expect(details).to_contain_text("limit on speed is the disk, from which each token reads weights.")
        bars = "#tiers .weights, #tiers .gpu .cache"
        shares = user.page.evaluate(
            f"[...document.querySelectorAll('{bars}')].map((i) => i.offsetWidth / i.parentNode.offsetWidth)"
        )
    assert shares == pytest.approx([91 / 400, 20 / 400, 164 / 400, 145 / 400], abs=0.005)

    status["tiers"] = {"cpu": tier(500, 5, 0), "disk": tier(None, 3, 0)}
    user.poll_now()
    expect(user.page.locator("#glance .legend span")).to_have_text(["RAM 63%", "Disk 37%"])


@pytest.mark.full
def test_a_real_model_that_does_not_fit_is_shown_on_the_disk(user, site):
    site.stop()
    with ServerProcess(SMOL, "--port", str(site.port), "--ram", "500M", "--context", "512") as served:
        user.visit(f"{served.url}/?again")
        user.send("What is the capital of France? Answer in one sentence.")
        expect(user.replies).to_contain_text("Paris")
        status = user.page.request.get(f"{served.url}/status").json()
        with user.panel("Settings") as details:
            shown = details.locator("#tiers .disk .share").text_content().partition(" · ")[2]
    assert parse_size(shown) == pytest.approx(status["tiers"]["disk"]["weight_bytes"], rel=0.1)


def test_a_stopped_server_shows_no_figures_and_its_return_clears_the_error(user, site):
    site.say("**A**")
    user.send("One")
    site.stop()
    user.poll_now()
    expect(user.notices).to_contain_text("The server is not answering.")
    with user.panel("Settings") as details:
        expect(details.get_by_text("Disk reads")).to_be_hidden()
    expect(user.page.locator("#glance")).to_be_hidden()
    user.press("Edit the reply")
    user.page.get_by_role("textbox", name="Edited text").fill("**B**")
    user.press("Save")
    expect(user.replies).to_have_text(["**B**"])
    user.send("Two")

    site.start()
    user.poll_now()
    expect(user.page.get_by_role("alert")).to_have_count(0)
    expect(user.replies.locator("strong")).to_have_text(["B"])
    user.press("Try again")
    expect(user.replies).to_have_text(["B", "A"])


@pytest.mark.full
@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs SIGSTOP")
def test_a_frozen_server_shows_no_speed_and_the_reply_comes_when_it_thaws(user, site, reciter):
    site.stop()
    with ServerProcess(reciter, "--port", str(site.port)) as served:
        user.visit(f"{served.url}/?again")
        served.process.send_signal(signal.SIGSTOP)
        user.begin("Hi")
        expect(user.state).to_have_text("Offline")
        expect(user.page.locator(".figures")).to_have_text("Waiting for the server")
        expect(user.page.locator("#placement")).to_have_attribute("hidden", "")
        served.process.send_signal(signal.SIGCONT)
        expect(user.replies).to_contain_text("done.")
        expect(user.page.get_by_role("alert")).to_have_count(0)


@at()
def test_an_unloaded_model_is_shown_as_such_and_a_message_loads_it(user, site):
    site.start(idle_unload_s=0.05)
    expect(user.state).to_have_text("Not loaded")
    expect(user.page.locator("#limit")).to_have_text(re.compile("^No model is in memory"))
    site.say("*A*")
    user.send("Hi")
    expect(user.replies.locator("em")).to_have_text("A")


@at("phone")
def test_a_key_is_asked_for_without_taking_the_focus_and_a_wrong_one_is_refused(user, site):
    key = user.page.get_by_label("API key")
    user.box.click()
    user.page.keyboard.type("The first half")
    site.start(api_key="sesame")
    user.poll_now()
    expect(key).to_be_visible()
    user.page.keyboard.type(" and the rest")
    expect(user.box).to_have_value("The first half and the rest")

    key.fill("wrong")
    key.press("Enter")
    expect(user.page.get_by_role("alert")).to_have_text("The server refused that API key.")
    expect(key).to_be_focused()
    key.fill("sesame")
    key.press("Enter")
    expect(key).to_be_hidden()
    user.reload()
    site.say("*A*")
    user.press("Send")
    expect(user.replies.locator("em")).to_have_text("A")


@at()
def test_no_long_wait_of_the_locked_page_delays_polling_once_it_is_unlocked(user, site):
    site.start(api_key="sesame")
    user.page.add_init_script(
        "const wait = setTimeout; window.setTimeout = (act, ms) => ms <= 1000 && wait(act, ms);"
    )
    user.page.reload()
    expect(user.page.locator("#limit")).to_have_text("Enter the API key to see this.")
    user.page.get_by_label("API key").fill("sesame")
    user.press("Unlock")
    expect(user.state).to_have_text("Loaded")
    site.stop()
    expect(user.state).to_have_text("Offline")
