"""Why one item cannot be used."""


class BadMedia(Exception):
    """The caller's fault. The message is a clause, which the pipeline puts after the item's name."""


def too_large(limit: int, modality: str) -> BadMedia:
    return BadMedia(f"it is larger than the limit of {limit:,} bytes (--mm-{modality}-max-input-bytes)")
