"""Gives the keys in a script the names of a layout."""

import re
from types import MappingProxyType

from herder.core.errors import SetupError
from herder.store.layout import FLAG, Layout

_KEY = re.compile(r"(?<=')herder:(\w+)")
_WORDS = MappingProxyType(
    {
        "herder_responses": "response",
        "herder_conversations": "conversation",
        "herder_conversation_items": "item",
        "herder_response_items": "order",
    }
)


class Keys:
    """Every key has a part that starts with `herder`, so none can be one of SMG's."""

    def __init__(self, layout: Layout) -> None:
        self._prefix = f"{layout.owner}:herder{layout.suffix}:".removeprefix(":")
        self._words = {
            word: word if (name := layout.tables[own].name) == own else name for own, word in _WORDS.items()
        }
        if len(set(self._words.values())) < len(_WORDS):
            raise SetupError(f"{FLAG} gives two kinds of keys one name: {', '.join(self._words.values())}")

    def named(self, script: str) -> str:
        return _KEY.sub(lambda key: self._prefix + self._words.get(key[1], key[1]), script)
