"""The chat playground, in Chromium."""

import json

import pytest
from playwright.async_api import expect

from herder.core.media import MediaSupport
from tests.dashboard.tab import MARKUP
from tests.media.checkpoints import write_qwen
from tests.media.samples import RED, data_url, png

pytestmark = pytest.mark.slow


async def open_playground(rig, tab, worker):
    await tab.open(await rig.gateway(worker), "/ui#/playground")
    await expect(tab["#model"]).to_have_value(worker.model)


def last_chat(tab):
    return json.loads([each for each in tab.requests if each.method == "POST"][-1].post_data)


async def test_an_answer_streams_as_text_and_joins_the_conversation(rig, tab):
    worker = await rig.worker("http", model=MARKUP)
    await open_playground(rig, tab, worker)
    worker.say([{"reasoning_content": MARKUP}, "Grüße ", MARKUP])
    worker.hold(2)
    await tab["#system"].fill("Be brief")
    await tab["#temperature"].fill("0")
    await tab.say(MARKUP)
    await expect(tab[".answer[aria-busy=true] details p"]).to_have_text(MARKUP)
    await expect(tab[".answer[aria-busy=true] .text"]).to_have_text("Grüße")
    worker.release()
    await expect(tab[".answer[aria-busy=false] .text"]).to_have_text(f"Grüße {MARKUP}")
    await expect(tab[".answer footer"]).to_contain_text("tokens in")
    await expect(tab[".question"]).to_have_text(MARKUP)
    assert await tab[".flaw"].count() == await tab.injected() == 0

    await tab.say("And?")
    await expect(tab[".answer[aria-busy=false]"]).to_have_count(2)
    sent = last_chat(tab)
    assert [each["content"] for each in sent["messages"]] == ["Be brief", MARKUP, f"Grüße {MARKUP}", "And?"]
    assert sent["temperature"] == 0

    await tab.button("New chat").click()
    await tab.say("Anew")
    await expect(tab[".answer[aria-busy=false]"]).to_have_count(1)
    assert [each["content"] for each in last_chat(tab)["messages"]] == ["Be brief", "Anew"]


async def test_an_image_reaches_the_worker(rig, tab, tmp_path):
    worker = await rig.worker(
        tokenizer=write_qwen(tmp_path), vision=MediaSupport(modalities=frozenset({"image"}))
    )
    await open_playground(rig, tab, worker)
    picture = {"name": "red.png", "mimeType": "image/png", "buffer": png(RED)}
    notes = {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"words"}
    await tab["#files"].set_input_files([picture, picture | {"name": "spare.png"}, notes])
    await expect(tab["#chat-error"]).to_have_text("notes.txt is not an image")
    await tab.button("Remove spare.png").click()
    await tab.say("What colour?")
    await expect(tab[".answer[aria-busy=false]"]).to_be_visible()
    await expect(tab[".question img"]).to_have_js_property("complete", True)
    image, text = last_chat(tab)["messages"][0]["content"]
    assert image["image_url"]["url"].split(",")[1] == data_url(png(RED)).split(",")[1]
    assert text["text"] == "What colour?"
    assert len(worker.calls[0].media) == 1


async def test_an_unfinished_answer_says_so(rig, tab):
    tab.fetches_may_fail = True
    worker = await rig.worker("http")
    await open_playground(rig, tab, worker)

    worker.fail(400, MARKUP)
    await tab.say("Refused")
    await expect(tab["#chat-error"]).to_contain_text(MARKUP)
    await expect(tab["#message"]).to_have_value("Refused")
    assert await tab["#transcript article"].count() == await tab.injected() == 0

    worker.die_after(3)
    await tab.say("Broken")
    await expect(tab[".flaw"]).to_contain_text(["Cut off: "])

    worker.say("Too lo", "length")
    await tab.say("Limited")
    await expect(tab[".flaw"].nth(1)).to_have_text("Cut off at the token limit")

    worker.hold(3)
    await tab.say("Stopped")
    await expect(tab[".answer[aria-busy=true] .text"]).not_to_be_empty()
    await tab.button("Stop").click()
    await expect(tab[".flaw"].nth(2)).to_have_text("Stopped")
    await worker.idle()
    assert worker.calls[-1].outcome == "aborted"

    half = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
    await tab.page.route("**/chat/completions", lambda route: route.fulfill(body=half))
    await tab.say("Dropped")
    await expect(tab[".flaw"].nth(3)).to_have_text("Cut off: The connection ended before the answer did")
