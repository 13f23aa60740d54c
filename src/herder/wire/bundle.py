"""The tokenizer bundle that `GetTokenizer` streams: a flat ZIP of a model's text files."""

import hashlib
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

from smg_grpc_proto.generated.common_pb2 import GetTokenizerChunk

BUNDLE_PATTERNS = (
    "tokenizer.json",
    "tokenizer_config.json",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "*.model",
    "*.tiktoken",
    "*.jinja",
)
CHUNK_BYTES = 64 * 1024


def pack_bundle(folder: Path) -> bytes:
    """Equal files give equal bytes, whatever their dates, so the digest identifies the tokenizer."""
    paths = sorted({path for pattern in BUNDLE_PATTERNS for path in folder.glob(pattern) if path.is_file()})
    if not paths:
        raise FileNotFoundError(f"{folder} holds no tokenizer files")
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in paths:
            archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def bundle_chunks(bundle: bytes) -> Iterator[GetTokenizerChunk]:
    """The messages of the reply. Only the last one carries the digest."""
    for start in range(0, len(bundle), CHUNK_BYTES):
        end = start + CHUNK_BYTES
        digest = hashlib.sha256(bundle).hexdigest() if end >= len(bundle) else ""
        yield GetTokenizerChunk(data=bundle[start:end], sha256=digest)
