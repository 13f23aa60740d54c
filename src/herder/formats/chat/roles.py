"""Refuses a message that a template would pass over, as many do if they do not know its role."""

import re
from collections.abc import Callable, Set

from msgspec.structs import replace

from herder.core.errors import Unsupported
from herder.core.request import Message, Text
from herder.formats.chat.probes import Habits

_SPEAKERS = frozenset({"system", "developer", "user", "assistant"})
_STAND_IN = "HERDER_MESSAGE_"


def safe_roles(habits: Habits) -> frozenset[str]:
    return (_SPEAKERS | {"tool"}) if habits.shows_results else _SPEAKERS


def check_shown(messages: list[Message], safe: Set[str], render: Callable[[list[Message]], str]) -> None:
    """Their own text is no evidence, since a template may escape it or another message repeat it."""
    doubtful = {at for at, each in enumerate(messages) if each.role not in safe}
    marked = [
        replace(each, parts=[Text(f"{_STAND_IN}{at}.")]) if at in doubtful else each
        for at, each in enumerate(messages)
    ]
    shown = re.findall(_STAND_IN + r"([0-9]{1,9})\.", render(marked))
    if dropped := doubtful.difference(map(int, shown)):
        role = messages[min(dropped)].role[:32]
        raise Unsupported(
            f"This model's chat template drops messages with the role {role!r}.", param="messages"
        )
