"""The plots, the workers and the recent requests, in Chromium."""

import asyncio
import re
from urllib.parse import urlsplit

import pytest
from playwright.async_api import expect

from tests.dashboard.tab import MARKUP
from tests.ports import free_port
from tests.server.rig import open_rig
from tests.server.split.fleets import open_fleet

pytestmark = pytest.mark.slow

LONG = [{"role": "user", "content": "one two three four " * 40}]


async def test_traffic_shows_in_the_plots_and_requests(rig, tab):
    worker = await rig.worker()
    client = await rig.gateway(worker)
    await tab.open(client, "/ui/")
    await expect(tab["#no-requests"]).to_be_visible()

    replies = [await client.chat({"x-request-id": name}, messages=LONG) for name in ("first", "second")]
    usages = [reply.data["usage"] for reply in replies]
    cached, prompt = usages[1]["prompt_tokens_details"]["cached_tokens"], usages[0]["prompt_tokens"]
    await expect(tab["[data-field=hitRate] b"]).to_have_text(f"{cached / (2 * prompt):.0%}")
    for field in ("outputTokens", "requests", "firstTokenMean", "firstTokenP95"):
        await expect(tab[f"[data-field={field}] b"]).to_have_text(re.compile("[1-9]"))
        await expect(tab[f"g[data-field={field}] .line"]).to_have_attribute("d", re.compile(r"^M\d"))

    await expect(tab["#request-rows th"]).to_have_text(["second", "first"])
    secs = re.compile(r"\d m?s$")
    cells = [secs, "sim", worker.url, "done", secs, secs, str(prompt), "0%", "new"]
    await expect(tab["#request-rows tr:last-child td"]).to_have_text(cells)

    await tab.page.keyboard.press("Tab")
    await tab.button("first").press("Enter")
    await expect(tab["#explanation dl"]).to_contain_text("never sent before")
    await expect(tab["#explanation tbody th"]).to_have_text(f"{worker.url} chosen")
    await tab.page.keyboard.press("Escape")
    await expect(tab.button("first")).to_be_focused()
    await expect(tab.button("Pause")).to_have_attribute("aria-pressed", "true")


async def test_a_split_request_shows_both_legs_and_runs_until_decode_ends(rig, tab):
    fleet = await open_fleet(rig, "vllm-grpc")
    prefill, decode = fleet["prefill"], fleet["decode"]
    await tab.open(fleet.client)
    hold = decode.hold(after=1)
    asking = asyncio.create_task(fleet.client.chat({"x-request-id": "split"}))

    await expect(tab["#request-rows .state"]).to_have_text("running")
    await expect(tab["#request-rows td .code"]).to_have_text(f"{prefill.url} → {decode.url}")
    hold.release()
    await asking
    await expect(tab["#request-rows .state"]).to_have_text("done")
    await tab.button("split").click()
    await expect(tab["#explanation tbody th"]).to_have_text([f"{prefill.url} chosen", f"{decode.url} chosen"])


async def test_rates_skip_a_restart_and_a_long_silence(rig, tab):
    await tab.open(await rig.gateway())

    def sample(time, tokens, counts):
        totals = {"output_tokens": tokens, "first_token_secs": 1.5 * sum(counts)}
        return [{"totals": totals, "first_token_bounds": [1, 2], "first_token_counts": counts}, time]

    samples = [
        sample(0, 100, [5, 0, 0]),
        sample(2, 300, [15, 10, 0]),
        sample(4, 50, [1, 0, 0]),
        sample(6, 70, [1, 0, 0]),
        sample(14, 470, [1, 0, 4]),
        sample(16, 470, [1, 0, 4]),
        sample(99, 900, [9, 0, 4]),
    ]
    rates = await tab.page.evaluate(
        """async (samples) => {
            const rates = new (await import("/ui/static/rates.js")).Rates();
            return samples.map((sample) => rates.next(...sample));
        }""",
        samples,
    )
    assert [each.get("outputTokens") for each in rates] == [None, 100, None, 10, 42, 40, None]
    assert [each.get("firstTokenP95") for each in rates] == [None, 1.9, None, None, 2, 2, None]
    assert rates[1]["firstTokenMean"] == 1.5


async def test_a_worker_is_drained_and_undrained_by_keyboard(rig, tab):
    one, other = await rig.worker(), await rig.worker()
    client = await rig.gateway(one, other)
    await tab.open(client)
    await tab.button(f"Drain {one.url}").press("Enter")
    await expect(tab.button(f"Undrain {one.url}")).to_be_focused()
    await expect(tab["#roles"]).to_have_text("regular 1/2 ready")
    await client.until_statuses("draining", "ready")

    await tab.page.keyboard.press("Enter")
    await expect(tab["#roles"]).to_have_text("regular 2/2 ready")
    await client.until_statuses("ready", "ready")


async def test_markup_from_workers_and_clients_stays_text(rig, tab):
    worker, broken = await rig.worker(model=MARKUP), await rig.worker("http")
    client = await rig.gateway(worker)
    await broken.stop()
    await client.post("/workers", {"url": broken.url, "model_id": "gone", "labels": {MARKUP: MARKUP}})
    await client.chat({"x-request-id": MARKUP}, model=MARKUP)

    async def with_an_error(route):
        listing = (await client.get("/workers")).data
        listing["workers"][1]["last_error"] = MARKUP
        await route.fulfill(json=listing)

    await tab.page.route("**/workers", with_an_error)
    await tab.open(client)
    await expect(tab["#worker-rows tr"].filter(has_text=worker.url)).to_contain_text(MARKUP)
    await expect(tab[".problem:visible"]).to_have_text(MARKUP)
    await expect(tab[f"#worker-rows [title*='{MARKUP}={MARKUP}']"]).to_have_count(1)
    await tab.button(MARKUP).click()
    await expect(tab["#explanation-title"]).to_have_text(MARKUP)
    await expect(tab["#explanation dd"].first).to_have_text(MARKUP)
    assert await tab.injected() == 0
    await tab.page.unroute_all(behavior="wait")


async def test_a_thousand_workers_are_paged_filtered_and_ordered_on_a_phone(rig, tab):
    client = await rig.gateway(await rig.worker())
    (real,) = await client.workers()
    workers = [
        real | {"id": str(n), "url": f"grpc://node-{n}:1", "worker_type": "decode" if n % 4 else "prefill"}
        for n in range(1000)
    ]
    workers[777] |= {"status": "failed"}
    workers[555] |= {"load": 9}
    await tab.page.route("**/workers", lambda route: route.fulfill(json={"workers": workers}))
    await tab.page.set_viewport_size({"width": 360, "height": 700})
    await tab.open(client)
    addresses = tab["#worker-rows .code"]
    await expect(tab["#roles button"]).to_have_text(["prefill 250/250 ready", "decode 749/750 ready"])
    await expect(addresses).to_have_text([f"grpc://node-{n}:1" for n in range(0, 80, 4)])
    assert await tab.page.evaluate("document.documentElement.scrollWidth") == 360

    await tab.button("Next").click()
    await expect(tab["#worker-range"]).to_have_text("21–40 of 1,000")
    await tab.button("decode 749/750 ready").click()
    await expect(tab["#worker-range"]).to_have_text("1–20 of 750")
    for order, first in (("trouble", 777), ("load", 555)):
        await tab["#worker-order"].select_option(order)
        await expect(addresses.first).to_have_text(f"grpc://node-{first}:1")
    await tab["#worker-filter"].fill("FAILED node")
    await expect(addresses).to_have_text(["grpc://node-777:1"])
    await tab["#worker-filter"].fill("nothing")
    await expect(tab["#no-workers"]).to_have_text("No worker matches.")


async def test_a_gateway_that_goes_away_is_marked_and_found_again(rig, tab):
    tab.fetches_may_fail = True
    port = free_port()
    async with open_rig() as first:
        await tab.open(await first.gateway(port=port))
        await expect(tab["#no-workers"]).to_contain_text("No workers yet")
    await expect(tab["#connection"]).to_have_text("Offline")
    await expect(tab["#outage"]).to_contain_text("What you see is from")

    worker = await rig.worker()
    await rig.gateway(worker, port=port)
    await expect(tab["#worker-rows"]).to_contain_text(worker.url)
    await expect(tab["#connection"]).to_have_text("Live")
    await expect(tab["#outage"]).to_be_hidden()


async def test_each_key_is_asked_for_and_goes_only_to_its_own_routes(rig, tab):
    tab.fetches_may_fail = True
    worker = await rig.worker()
    client = await rig.gateway(
        worker, wait=False, api_key="for-clients", control_plane_api_keys=("1:reader:viewer:for-viewers",)
    )
    await client.until_statuses("ready", headers={"x-api-key": "for-viewers"})
    await tab.open(client)
    await expect(tab["#connection"]).to_have_text("Locked")
    await tab.enter_key("wrong")
    await expect(tab["#keys[open] #keys-reason"]).to_contain_text("wrong")
    await tab.enter_key("for-viewers")
    await tab.button(f"Drain {worker.url}").click()
    await expect(tab["#drain-error"]).to_contain_text(f"Could not drain {worker.url}: The role viewer")
    await expect(tab["#connection"]).to_have_text("Live")

    await tab["nav"].get_by_text("Playground").click()
    await tab.enter_key("for-clients")
    await expect(tab["#model"]).to_have_value("sim")
    await tab.page.reload()
    worker.say("Welcome")
    await tab.say("Hello")
    await expect(tab[".answer .text"]).to_have_text("Welcome")

    sent = {(urlsplit(each.url).path, each.headers.get("authorization")) for each in tab.requests}
    assert {path for path, key in sent if key == "Bearer for-clients"} == {
        "/v1/models",
        "/v1/chat/completions",
    }
    admin_paths = {"/ui/stats", "/workers", "/routing/requests"}
    assert {path for path, key in sent if key == "Bearer for-viewers" and "drain" not in path} == admin_paths
    assert await tab.page.context.storage_state() == {"cookies": [], "origins": []}
