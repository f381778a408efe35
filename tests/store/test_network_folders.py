"""The default cache is in the home folder, which the machines of a cluster share."""

import shutil

import pytest

from autoselect.selection.store import bundle, database, mounts
from autoselect.selection.store.cache import DiskCache
from autoselect.selection.store.decision import Decision
from tests.store.samples import OLD_CACHE, decision


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A table of mounts stands in for the file server."""
    table = f"/dev/a / ext4 rw 0 0\nserver:/ {tmp_path}/our\\040home nfs4 rw 0 0\n"
    (tmp_path / "mounts").write_text(f"{table}/dev/b {tmp_path}/our\\040home/disk xfs rw 0 0\n")
    monkeypatch.setattr(mounts, "MOUNTS", tmp_path / "mounts")
    (tmp_path / "our home").mkdir()
    return tmp_path / "our home"


def uses_shared_memory(cache):
    def look(connection):
        connection.write("note", "text")
        return (cache.folder / "cache.db-shm").exists()

    return database.use(cache.folder, look, writing=True)


def test_only_a_cache_on_a_local_disk_uses_shared_memory(home, tmp_path):
    (tmp_path / "link").symlink_to(home)
    folders = [home / "a", tmp_path / "link" / "b", home / "disk" / "c", tmp_path / "our home 2"]
    assert [uses_shared_memory(DiskCache(f)) for f in folders] == [False, False, True, True]


def test_earlier_releases_cache_opens_whole_there_and_stops_using_shared_memory(home):
    cache = DiskCache(shutil.copytree(OLD_CACHE, home / "cache"))
    old = bundle.read(OLD_CACHE.with_name("bundle.json"))
    assert bundle.in_order(cache.all(Decision)) == old != []
    assert not uses_shared_memory(cache)
    cache.put({decision().id: decision()})
    assert bundle.in_order(cache.all(Decision)) == bundle.in_order([*old, decision()])
