import numpy as np
import pytest

from spma_jax.training import checkpoints


def test_a_flipped_bit_in_the_weights_is_noticed(tmp_path):
    weights = np.random.RandomState(0).bytes(200_000)
    tree = {"weights": np.frombuffer(weights, np.uint8), "seed": np.uint32(3), "flag": np.True_}
    checkpoints.save(tmp_path, 0, tree)
    assert checkpoints.latest(tmp_path).arrays["seed"] == 3
    (path,) = (
        p for p in tmp_path.rglob("*") if p.is_file() and weights[9000:9050] in p.read_bytes()
    )
    content = bytearray(path.read_bytes())
    content[content.index(weights[9000:9050])] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"is damaged.*checksum is wrong"):
        checkpoints.latest(tmp_path)
