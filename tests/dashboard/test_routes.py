"""The dashboard's routes, without a browser."""

import pytest

from herder.server.dashboard.routes import FOLDER


async def test_files_need_no_key_and_figures_need_the_admin_key(rig):
    client = await rig.gateway(api_key="admin", tenant_api_key=("team:client",))
    for path in ("/ui", *(f"/ui/static/{file.name}" for file in FOLDER.iterdir())):
        reply = await client.get(path)
        assert reply.status == 200, path
        policy = reply.headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
    for key, status in (("wrong", 401), ("client", 403), ("admin", 200)):
        assert (await client.get("/ui/stats", headers={"authorization": f"Bearer {key}"})).status == status


@pytest.mark.parametrize("name", ["missing.js", "..%2Froutes.py"])
async def test_no_other_file_is_served(rig, name):
    reply = await (await rig.gateway()).get(f"/ui/static/{name}")
    assert reply.status == 404
    assert "The dashboard has no file" in reply.data["error"]["message"]


async def test_stats_add_up_all_models_and_leave_cancellations_out_of_failures(rig):
    one, other = await rig.worker(), await rig.worker(model="other")
    client = await rig.gateway(one, other)
    assert set((await client.get("/ui/stats")).data["totals"].values()) == {0}

    one.say("Hi", cached_tokens=3)
    usages = [(await client.chat(model=model)).data["usage"] for model in ("sim", "other")]
    stats = (await client.get("/ui/stats")).data
    assert stats["totals"].pop("first_token_secs") > 0
    assert stats["totals"] == {
        "requests": 2,
        "failures": 0,
        "prompt_tokens": sum(usage["prompt_tokens"] for usage in usages),
        "cached_tokens": 3,
        "output_tokens": sum(usage["completion_tokens"] for usage in usages),
    }
    assert sum(stats["first_token_counts"]) == 2
    assert len(stats["first_token_counts"]) == len(stats["first_token_bounds"]) + 1

    one.fail(400)
    await client.chat()
    other.hold(1)
    _, writer = await client.open_raw("/v1/completions", {"model": "other", "prompt": "a"})
    await other.called(2)
    assert (await client.get("/ui/stats")).data["serving"] == 1
    writer.close()
    await client.until_metric("smg_router_requests_total", 4)
    assert (await client.get("/ui/stats")).data["totals"]["failures"] == 1
