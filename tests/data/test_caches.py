"""The caches are private, limited in size, and never trusted unchecked."""

import os
import shutil
import stat

import numpy as np
import pytest

from spma_jax import cli
from spma_jax.data.caches.features import FeatureCache
from spma_jax.data.readers.archives import unpacked
from spma_jax.system import caches
from tests.photos import write_classes


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))


def test_an_archive_has_one_private_copy_which_the_command_shows_and_clears(tmp_path, capsys):
    shutil.make_archive(tmp_path / "a", "zip", write_classes(tmp_path / "a", ["cat"], 1))
    caches.root().mkdir(0o755, parents=True)
    for seconds in range(3):
        os.utime(tmp_path / "a.zip", (seconds, seconds))
        unpacked(tmp_path / "a.zip")
    assert len(list(caches.root().rglob("*.png"))) == 1
    assert stat.S_IMODE(caches.root().stat().st_mode) == 0o700
    assert cli.main(["cache"]) == 0
    assert "| archives | 1 " in capsys.readouterr().out
    assert cli.main(["cache", "--clear"]) == 0
    assert not list(caches.root().rglob("*.png"))


def test_the_least_recently_used_entries_go_first(monkeypatch):
    for name, last_used in (("a", 2), ("b", 1), ("c", 3)):
        (folder := caches.cache_folder("images") / name).mkdir(parents=True)
        (folder / "file").write_bytes(bytes(10**6))
        os.utime(folder, (last_used, last_used))
    monkeypatch.setenv("SPMA_JAX_CACHE_GB", "0.0025")
    caches.trim()
    assert sorted(entry.path.name for entry in caches.entries("images")) == ["a", "c"]


def test_no_flipped_bit_of_cached_features_is_believed():
    cache, keys = FeatureCache.of("weights"), np.array([b"a", b"b"], "S16")
    cache.add(keys, features := np.float32([[1, 2], [3, 4]]))
    np.testing.assert_array_equal(cache.read(keys, 2)[0], features)
    (path,) = cache.folder.glob("*.npz")
    content = path.read_bytes()
    for place in range(0, len(content), 7):
        path.write_bytes(content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :])
        assert not cache.read(keys, 2)[1].any()


def test_a_look_up_opens_only_the_files_that_it_needs_and_outlives_its_index(monkeypatch):
    cache, keys = FeatureCache.of("weights"), np.array([b"a", b"b", b"c"], "S16")
    for row in range(3):
        cache.add(keys[row : row + 1], np.float32([[row]]))
        assert cache.read(keys, 1)[1].sum() == row + 1
    opened, original = [], FeatureCache._opened
    monkeypatch.setattr(FeatureCache, "_opened", lambda *a: opened.append(a) or original(*a))
    assert (cache.read(keys[2:], 1)[0].tolist(), len(opened)) == ([[2]], 1)
    (cache.folder / "index").write_bytes((cache.folder / "index").read_bytes()[:-30])
    assert cache.read(keys, 1)[0].tolist() == [[0], [1], [2]]
