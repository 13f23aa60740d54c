import hashlib
import io
import os
import zipfile

import pytest

from herder.wire.bundle import CHUNK_BYTES, bundle_chunks, pack_bundle


def test_a_bundle_holds_the_text_files_and_follows_links(tmp_path):
    (tmp_path / "blob").write_text("{}")
    (tmp_path / "tokenizer.json").symlink_to(tmp_path / "blob")
    for name in ("chat_template.jinja", "model.safetensors", "modeling.py"):
        (tmp_path / name).write_text(name)
    archive = zipfile.ZipFile(io.BytesIO(pack_bundle(tmp_path)))
    assert {name: archive.read(name) for name in archive.namelist()} == {
        "tokenizer.json": b"{}",
        "chat_template.jinja": b"chat_template.jinja",
    }


def test_file_dates_do_not_change_a_bundle(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    before = pack_bundle(tmp_path)
    os.utime(tmp_path / "tokenizer.json", (0, 0))
    assert pack_bundle(tmp_path) == before


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="no tokenizer files"):
        pack_bundle(tmp_path)


@pytest.mark.parametrize("size", [1, CHUNK_BYTES, CHUNK_BYTES + 1, 2 * CHUNK_BYTES])
def test_chunks_join_to_the_bundle_and_only_the_last_has_the_digest(size):
    bundle = b"x" * size
    *first, last = chunks = list(bundle_chunks(bundle))
    assert b"".join(chunk.data for chunk in chunks) == bundle
    assert last.sha256 == hashlib.sha256(bundle).hexdigest()
    assert not any(chunk.sha256 for chunk in first)
