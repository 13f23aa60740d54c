"""Validates against the Open Responses schema, and against the SDK's types for what only OpenAI defines."""

import copy
import json

import jsonschema
import pydantic
from openai.types.responses import Response, ResponseStreamEvent

_SDK_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def check_with_sdk(value):
    """The SDK lists only OpenAI's own error codes."""
    value = copy.deepcopy(value)
    response = value.get("response", value)
    if response.get("error"):
        response["error"]["code"] = "server_error"
    return _SDK_EVENT.validate_python(value) if "sequence_number" in value else Response.model_validate(value)


class Schema:
    def __init__(self, shared_data):
        (path,) = (shared_data / "specs" / "openresponses").glob("openapi-*.json")
        self._components = json.loads(path.read_text())["components"]
        schemas = self._components["schemas"]
        # The published file lost the object case of this one field, and so allows only null.
        schemas["JsonSchemaResponseFormat"]["properties"]["schema"] = {"type": ["object", "null"]}
        self._events = {
            schema["properties"]["type"]["enum"][0]: name
            for name, schema in schemas.items()
            if name.endswith("StreamingEvent")
        }

    def check(self, name, value):
        schema = {"$ref": f"#/components/schemas/{name}", "components": self._components}
        jsonschema.Draft202012Validator(schema).validate(value)

    def check_event(self, event):
        self.check(self._events[event["type"]], event)
