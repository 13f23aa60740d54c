import errno
import os

import pytest

from herder.wire.segments import Segments
from herder.wire.shm import PREFIX, TransferFailed, take_segment
from herder.wire.tensors import BadTensor


def offer(segments, content):
    """Returns what a worker reads."""
    segment = segments.offer(content, lambda: [content[:1], memoryview(content)[1:]])
    try:
        return bytes(take_segment(segment.path.name, 0, segment.size, segment.path.parent))
    finally:
        segment.remove()


def contents(folder):
    return sorted(path.read_bytes() for path in folder.iterdir())


def test_only_repeats_are_kept_and_the_least_recently_used_go_first(tmp_path):
    segments = Segments(tmp_path, cache_bytes=8, cache_secs=3600)

    for content in (
        b"once",
        b"aaaa",
        b"aaaa",
        b"bbbb",
        b"bbbb",
        b"aaaa",
        b"cccc",
        b"cccc",
        *[b"too large"] * 2,
    ):
        assert offer(segments, content) == content

    segments.forget()
    assert contents(tmp_path) == [b"aaaa", b"cccc"]
    segments.forget(0)
    assert contents(tmp_path) == []


def test_a_kept_file_that_someone_deleted_is_written_again(tmp_path):
    segments = Segments(tmp_path, 8, 3600)
    for _ in range(2):
        offer(segments, b"aaaa")
    next(tmp_path.iterdir()).unlink()

    assert offer(segments, b"aaaa") == b"aaaa"


def test_a_full_disk_empties_the_cache_and_leaves_nothing(tmp_path, monkeypatch):
    segments = Segments(tmp_path, 8, 3600)
    for _ in range(2):
        offer(segments, b"aaaa")

    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", full)
        with pytest.raises(OSError, match="full"):
            offer(segments, b"bbbb")

    assert contents(tmp_path) == []


def test_a_sweep_takes_orphans_only(tmp_path):
    owner = Segments(tmp_path, 8, 3600)
    live = [owner.offer("same", lambda: [b"live"]) for _ in range(3)]
    live.pop(1).remove()
    owner.forget(0)
    (tmp_path / f"{PREFIX}orphan").write_bytes(b"orphan")
    (tmp_path / "smg-tokenspeed-1-2-3").write_bytes(b"foreign")

    Segments(tmp_path, 0, 0).sweep()

    assert contents(tmp_path) == [b"foreign", b"live", b"live"]
    assert {each.path.stat().st_mode & 0o777 for each in live} == {0o600}


def test_a_segment_of_smgs_is_read_at_its_offset_and_deleted(tmp_path):
    (tmp_path / "smg-tokenspeed-1-2-3").write_bytes(b"0123456789")

    assert (take_segment("/smg-tokenspeed-1-2-3", 2, 3, tmp_path), contents(tmp_path)) == (b"234", [])


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("other", BadTensor),
        ("", BadTensor),
        (f"{PREFIX}folder/../other", BadTensor),
        (f"{PREFIX}\0", BadTensor),
        (f"{PREFIX}folder", BadTensor),
        (f"{PREFIX}pipe", BadTensor),
        (f"{PREFIX}short", BadTensor),
        (f"{PREFIX}link", TransferFailed),
        (f"{PREFIX}missing", TransferFailed),
    ],
)
def test_nothing_but_a_whole_segment_is_read(tmp_path, name, error):
    (other := tmp_path / "other").write_bytes(b"data")
    (tmp_path / f"{PREFIX}short").write_bytes(b"dat")
    (tmp_path / f"{PREFIX}folder").mkdir()
    (tmp_path / f"{PREFIX}link").symlink_to(other)
    os.mkfifo(tmp_path / f"{PREFIX}pipe")

    with pytest.raises(error):
        take_segment(name, 0, 4, tmp_path)

    assert other.exists()
