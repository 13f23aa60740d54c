"""What every Responses stream must satisfy."""

import json

TERMINAL = {"response.completed", "response.incomplete", "response.failed"}
TEXT_EVENTS = {
    "message": ("response.output_text", "text", "response.content_part"),
    "reasoning": ("response.reasoning_summary_text", "text", "response.reasoning_summary_part"),
    "function_call": ("response.function_call_arguments", "arguments", None),
    "custom_tool_call": ("response.custom_tool_call_input", "input", None),
}


def parse_stream(raw):
    events = []
    text = raw if isinstance(raw, str) else raw.decode()
    assert text.endswith("\n\n") or not text
    for block in text.split("\n\n")[:-1]:
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def written(item):
    if item["type"] in ("message", "reasoning"):
        return "".join(part["text"] for part in item["content"])
    return item["arguments" if item["type"] == "function_call" else "input"]


def check_stream(events):
    """Returns the final response, having checked that the events add up to it."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    first, *middle, last = events
    assert (first["type"], first["response"]["output"]) == ("response.created", [])
    assert last["type"] in TERMINAL
    final = last["response"]
    assert last["type"] == "response." + final["status"].replace("cancelled", "incomplete")
    done, item, steps, text = [], None, [], ""
    for event in middle:
        kind = event["type"]
        if kind in ("response.queued", "response.in_progress"):
            assert (event["response"]["id"], event["response"]["output"]) == (final["id"], done)
            continue
        assert event["output_index"] == len(done)
        if kind == "response.output_item.added":
            assert item is None
            item, steps, text = event["item"], [], ""
            assert (item["status"], written(item)) == ("in_progress", "")
            continue
        prefix, key, part = TEXT_EVENTS[item["type"]]
        if kind == "response.output_item.done":
            assert (event["item"]["id"], written(event["item"])) == (item["id"], text)
            closing = [f"{prefix}.done"] if part or event["item"]["status"] == "completed" else []
            assert steps == ([f"{part}.added", *closing, f"{part}.done"] if part else closing)
            done.append(event["item"])
            item = None
            continue
        assert event["item_id"] == item["id"]
        if kind == f"{prefix}.delta":
            assert event["delta"]
            assert steps == ([f"{part}.added"] if part else [])
            text += event["delta"]
        else:
            steps.append(kind)
            assert (event["part"]["text"] if "part" in event else event[key]) == text
    if item is None:
        assert final["output"] == done
    else:
        assert final["status"] in ("failed", "cancelled")
        *finished, cut = final["output"]
        assert (finished, cut["id"], cut["status"], written(cut)) == (done, item["id"], "incomplete", text)
    if final["status"] == "completed":
        assert all(each["status"] == "completed" for each in done if "call_id" in each)
    return final
