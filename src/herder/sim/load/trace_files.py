"""Finds trace files and reads them as UTF-8, however they were compressed or saved."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from pathlib import Path

from herder.core.errors import SetupError

MAX_BYTES = 2 << 30
TRACE_NAME = re.compile(r"[^.].*\.(json|jsonl|ndjson)(\.(gz|bz2|xz))?", re.IGNORECASE)
UNREADABLE_FORMATS = {b"\x28\xb5\x2f\xfd": "Zstandard", b"PK\x03\x04": "ZIP"}


def find_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    try:
        files = sorted(file for file in path.iterdir() if TRACE_NAME.fullmatch(file.name) and file.is_file())
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    if not files:
        raise SetupError(f"{path}: the folder holds no .json or .jsonl file, compressed or not")
    return files


def read_text(path: Path) -> bytes:
    """The file's text in UTF-8, with no BOM and with LF line ends."""
    try:
        with path.open("rb") as file:
            data = _read_bounded(_decompressed(file, path), path)
        if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
            data = data.decode(encoding).encode()
    except (OSError, EOFError, lzma.LZMAError, zlib.error, UnicodeError) as error:
        raise SetupError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    # Files that were joined with `cat` carry a BOM at the start of each part.
    return data.replace(codecs.BOM_UTF8, b"").replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _decompressed(file: io.BufferedReader, path: Path) -> io.BufferedIOBase:
    magic = file.peek(6)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if magic.startswith(b"BZh"):
        return bz2.BZ2File(file)
    if magic.startswith(b"\xfd7zXZ"):
        return lzma.LZMAFile(file)
    if name := UNREADABLE_FORMATS.get(magic[:4]):
        raise SetupError(f"{path}: {name} files cannot be read; unpack it, or use gzip, bzip2 or xz")
    return file


def _read_bounded(file: io.BufferedIOBase, path: Path) -> bytes:
    data = io.BytesIO()
    while chunk := file.read(1 << 20):
        data.write(chunk)
        if data.tell() > MAX_BYTES:
            raise SetupError(f"{path}: it holds over {MAX_BYTES:,} bytes of text; replay a part of it")
    return data.getvalue()
