import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from spma_jax.data.caches.images import cached

IMAGES = np.random.RandomState(0).randint(0, 256, (5, 4, 4, 3), np.uint8)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch, quick_leases):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.mark.parametrize(
    "harm", [lambda b: bytes(len(b)), lambda b: b[:-9], lambda b: b[1:] + b"0"]
)
def test_a_damaged_cache_is_decoded_again(harm, tmp_path, messages):
    cached("source", 0, IMAGES.shape, IMAGES)
    (path,) = tmp_path.rglob("*.rgb")
    path.write_bytes(harm(path.read_bytes()))
    np.testing.assert_array_equal(cached("source", 0, IMAGES.shape, IMAGES), IMAGES)
    assert "is damaged" in messages.text


def test_jobs_that_start_together_decode_once():
    decodings, start = [], threading.Barrier(4)

    def images():
        decodings.append(threading.Event().wait(0.2))
        yield from IMAGES

    def read(_):
        start.wait()
        return cached("source", 0, IMAGES.shape, images())

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(map(np.asarray, pool.map(read, range(4)))), [IMAGES] * 4)
    assert len(decodings) == 1


def test_a_failed_write_names_the_cache_and_leaves_no_draft(tmp_path):
    def images():
        yield IMAGES[0]
        raise OSError(28, "No space left on device")

    with pytest.raises(OSError, match=r"\.rgb: No space left on device\. XDG_CACHE_HOME"):
        cached("source", 0, IMAGES.shape, images())
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
