"""What is kept of a photo and of a class, and what is held out."""

import numpy as np
import pytest

from spma_jax.data.arrays import row_digests
from spma_jax.data.sources import read_images
from spma_jax.settings.run import DataSettings
from tests import photos, rows


def read(source, **settings):
    return read_images(DataSettings(source=str(source), **settings))


@pytest.mark.parametrize(("settings", "keeps_ends"), [({}, True), ({"central_crop": True}, False)])
def test_the_default_view_keeps_the_whole_photo(settings, keeps_ends, tmp_path):
    pixels = np.zeros((16, 48, 3), np.uint8)
    pixels[:, :8, 0] = 255
    for name in "ab":
        photos.save(tmp_path / name / "0.png", pixels)
    assert (read(tmp_path, image_size=14, **settings).train.inputs.max() > 200) == keeps_ends


def test_a_cap_draws_by_the_seed(tmp_path):
    source = rows.saved(tmp_path / "a.npz", np.arange(200.0)[:, None], np.arange(200) % 2)
    first, again, other = (
        read(source, train_per_class=10, test_share=0, split_seed=seed).train.inputs
        for seed in (0, 0, 1)
    )
    assert first.tolist() == again.tolist() != other.tolist()
    assert 60 < first.mean() < 140


@pytest.mark.parametrize("settings", [{}, {"test_share": 0.3}, {"validation": True}])
def test_equal_examples_stay_on_one_side(settings, tmp_path):
    twice = (np.concatenate([array] * 2) for array in rows.drawn([30] * 3))
    domain = read(rows.saved(tmp_path / "a.npz", *twice), **settings)
    assert len(domain.test.labels) >= 20
    assert not {*row_digests(domain.train.inputs)} & {*row_digests(domain.test.inputs)}


@pytest.mark.parametrize(("size", "held_out"), [(50, 30), (500, 150), (4000, 501)])
def test_a_network_gives_up_few_examples_to_be_scored(size, held_out, tmp_path):
    domain = read(rows.saved(tmp_path / "a.npz", *rows.drawn([size] * 3, dim=2)))
    assert (len(domain.test.labels), len(domain.rejoined().train.labels)) == (held_out, 3 * size)
