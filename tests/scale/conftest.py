import numpy as np
import pytest

from tests import tiny


@pytest.fixture(autouse=True)
def always_one_block(one_block):
    """As in the processes that these tests launch."""


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Three classes of 12 images, as .npy files."""
    folder = tmp_path_factory.mktemp("arrays")
    for name, array in tiny.image_arrays(per_class=12).items():
        np.save(folder / f"{name}.npy", array)
    return folder
