"""The `signature` of a thinking block, which clients send back unread.

It proves nothing here. It carries the thought itself if the caller asked not to be shown it.
"""

import base64

_PREFIX = "herder:"


def signature(hidden_thought: str = "") -> str:
    return _PREFIX + base64.b64encode(hidden_thought.encode()).decode()


def thought_in(signature: str) -> str:
    """Empty for a signature that somebody else made."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
