"""Where responses and conversations are kept."""

from dataclasses import dataclass
from typing import Literal

from herder.settings.schema import setting


@dataclass(frozen=True, kw_only=True)
class StorageSettings:
    """Stored responses and conversations"""

    history_backend: Literal["memory", "none"] = setting("memory", "Where history is kept.")
    history_memory_max_responses: int = setting(10_000, "Responses that `memory` keeps.", minimum=1)
    history_memory_max_items: int = setting(100_000, "Conversation items that `memory` keeps.", minimum=1)
    history_memory_retention_secs: float = setting(
        86_400, "Retention of `memory`, in seconds; 0 leaves it to the two bounds.", minimum=0
    )
