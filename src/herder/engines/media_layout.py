"""How vLLM is to batch the tensors of a modality's items."""

from collections.abc import Sequence

from herder.core.media import MediaItem


def flat_tensors(items: Sequence[MediaItem]) -> dict[str, list[int]]:
    """Those of which an item has a run of rows, with each item's count. Of the others it has one row."""
    first, rows = items[0], [each.encoder_input.shape[0] for each in items]
    flat = {first.encoder_key: rows} if first.flat else {}
    for name, tensor in first.side_tensors.items():
        counts = [each.side_tensors[name].shape[0] for each in items]
        # A mask with a row for each tile stays flat when there happens to be just one.
        per_tile = first.flat and counts == rows and len(tensor.shape) > 2
        if per_tile or set(counts) != {1}:
            flat[name] = counts
    return flat
