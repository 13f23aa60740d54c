"""What both dialects read alike in a tool that the gateway runs."""

import re
from typing import Any

from herder.api.fields import Fields, check_depth, invalid
from herder.core.tool_servers import HostedKind, HostedTool

MAX_LABEL_LENGTH = 256
_VERSION = re.compile(r"(_preview)?(_\d{4}_?\d\d_?\d\d)?$")
_BINDING = ("allowed_domains", "blocked_domains", "filters", "file_ids", "input_image_mask", "network_policy")
"""Options that it would mislead the caller to pass over."""


def unversioned(type: str) -> str:
    return _VERSION.sub("", type[:64], count=1)


def read_label(fields: Fields, key: str) -> str:
    label = fields.required(key, str).strip()
    if not 0 < len(label) <= MAX_LABEL_LENGTH or not label.isprintable():
        raise invalid(fields.param(key), f"expected 1 to {MAX_LABEL_LENGTH} printable characters")
    return label


def read_names(fields: Fields, key: str) -> frozenset[str] | None:
    names = fields.optional(key, list)
    if names is None:
        return None
    if any(type(name) is not str for name in names):
        raise invalid(fields.param(key), "expected an array of strings", "invalid_type")
    return frozenset(name.strip() for name in names)


def hosted_tool(kind: HostedKind, type: str, param: str, given: dict[str, Any]) -> HostedTool:
    check_depth(param, given)
    tool = HostedTool(kind=kind, type=type, param=param)
    for key, value in given.items():
        if value not in (None, [], {}):
            (tool.options if key in _BINDING else tool.hints)[key] = value
    return tool
