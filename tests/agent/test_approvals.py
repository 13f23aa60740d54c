import re

import pytest

from tests.agent.rig import FIND, REFUND, error_of, items, kinds, open_scene

pytestmark = pytest.mark.slow

USER = {"role": "user", "content": "hello"}


def answer(request, approve=True, **fields):
    return {
        "type": "mcp_approval_response",
        "approval_request_id": request["id"],
        "approve": approve,
        **fields,
    }


async def ask(scene, **fields):
    scene.say(REFUND)
    scene.worker.say("Done.", times=None)
    tools = [scene.tool(require_approval=None)]
    first = await scene.create(tools=tools, **fields)
    assert (first["status"], kinds(first), scene.shop.calls) == (
        "completed",
        ["mcp_list_tools", "mcp_approval_request"],
        [],
    )
    return tools, first, first["output"][1]


async def test_an_approved_call_runs_once(scene, stream):
    tools, first, request = await ask(scene, stream=stream)
    approving = {
        "tools": tools,
        "previous_response_id": first["id"],
        "input": [answer(request)],
        "stream": stream,
    }
    second = await scene.create(**approving)
    assert kinds(second) == ["mcp_call", "message"]
    assert (items(second)[0]["output"], items(second)[0]["approval_request_id"]) == (
        "refunded",
        request["id"],
    )
    assert scene.prompts[1].startswith(scene.prompts[0] + REFUND + "<|im_end|>\n<|im_start|>tool\nrefunded<")

    assert kinds(await scene.create(tools=tools, previous_response_id=second["id"])) == ["message"]
    assert scene.prompts[2].startswith(scene.prompts[1] + "Done.")
    assert "used before" in error_of(items(await scene.create(**approving))[0])
    assert scene.shop.calls == [("refund", 7)]


async def test_a_call_that_ran_before_the_worker_failed_is_neither_lost_nor_denied(scene):
    tools, first, request = await ask(scene)
    approving = {"tools": tools, "previous_response_id": first["id"], "input": [answer(request)]}
    scene.worker.fail(400)

    message = (await scene.post(**approving)).data["error"]["message"]

    [id] = re.findall(r"resp_\w+", message)
    kept = (await scene.client.get(f"/v1/responses/{id}")).data
    assert (kept["status"], items(kept)[0]["output"]) == ("failed", "refunded")
    await scene.create(tools=tools, previous_response_id=id, input=[])
    assert "tool\nrefunded<" in scene.prompts[-1]
    await scene.create(**approving)
    assert "already started once and may have taken effect" in scene.prompts[-1]
    assert scene.shop.calls == [("refund", 7)]


@pytest.mark.parametrize("backend", ["memory", "none"])
async def test_only_the_call_that_was_asked_about_can_be_approved(rig, backend):
    scene = await open_scene(rig, history_backend=backend, api_key="one", tenant_api_key=("other:two",))
    own, foreign = {"x-api-key": "one"}, {"x-api-key": "two"}
    tools, _, request = await ask(scene, headers=own, store=False)
    altered = [
        request | {"arguments": '{"order": 8}'},
        request | {"id": "mcpr_1"},
        request | {"name": "get_tracking"},
    ]
    for headers, asked in [*((own, each) for each in altered), (foreign, request)]:
        response = await scene.create(headers, tools=tools, input=[USER, asked, answer(asked)], store=False)
        assert "was not run again" in error_of(items(response)[0])
    assert scene.shop.calls == []
    respaced = request | {"arguments": '{ "order":7 }'}
    for _ in range(2):
        await scene.create(own, tools=tools, input=[USER, respaced, answer(request)], store=False)
    assert scene.shop.calls == [("refund", 7)]


async def test_another_gateway_takes_the_approval(rig, tmp_path):
    settings = {"history_backend": "sqlite", "history_path": str(tmp_path / "history.db")}
    one = await open_scene(rig, **settings)
    other = await open_scene(rig, one.shop, one.worker, **settings)
    tools, first, request = await ask(one)
    for scene in (other, one):
        await scene.create(tools=tools, previous_response_id=first["id"], input=[answer(request)])
        assert one.shop.calls == [("refund", 7)]


async def test_a_declined_call_is_explained_to_the_model(scene):
    tools, first, request = await ask(scene)
    declined = answer(request, False, reason="Too dear.")
    second = await scene.create(tools=tools, previous_response_id=first["id"], input=[declined])
    assert (kinds(second), scene.shop.calls) == (["message"], [])
    assert "tool\nError: The user declined this call. Too dear." in scene.prompts[1]
    reply = await scene.post(tools=tools, input=[USER, answer(request)])
    assert (reply.status, request["id"] in reply.data["error"]["message"]) == (400, True)


async def test_calls_that_need_no_approval_run_beside_one_that_does(scene):
    tools = [scene.tool(require_approval={"never": {"read_only": True}})]
    scene.say(REFUND + FIND, "Done.")
    first = await scene.create(tools=tools)
    assert (kinds(first)[1:], len(scene.shop.calls)) == (["mcp_call", "mcp_approval_request"], 1)
    await scene.create(tools=tools, previous_response_id=first["id"], input=[answer(first["output"][2])])
    results = "<|im_end|>\n<|im_start|>tool\norder 7 of Ada<|im_end|>\n<|im_start|>tool\nrefunded"
    assert FIND + REFUND + results in scene.prompts[1]
