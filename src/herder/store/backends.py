"""From the settings to a store."""

from herder.settings.storage import StorageSettings
from herder.store.base import Store
from herder.store.memory import MemoryBackend


def store_for(settings: StorageSettings) -> Store:
    backend = MemoryBackend(settings.history_memory_max_responses, settings.history_memory_max_items)
    return Store(
        None if settings.history_backend == "none" else backend,
        timeout_secs=5,
        retention_secs=settings.history_memory_retention_secs,
    )
