import json

import numpy as np
import pytest

from spma_jax.storage import checkpoints

WEIGHTS = np.random.RandomState(0).bytes(200_000)
TREE = {"weights": np.frombuffer(WEIGHTS, np.uint8), "seed": np.uint32(3), "flag": np.True_}


def flip_a_weight(folder):
    piece = WEIGHTS[9000:9050]
    (path,) = (p for p in folder.rglob("*") if p.is_file() and piece in p.read_bytes())
    content = bytearray(path.read_bytes())
    content[content.index(piece)] ^= 1
    path.write_bytes(content)


def test_a_flipped_bit_in_the_weights_is_noticed(tmp_path):
    checkpoints.save(tmp_path, 0, TREE)
    assert checkpoints.latest(tmp_path).arrays["seed"] == 3
    flip_a_weight(tmp_path)
    with pytest.raises(ValueError, match=r"is damaged.*checksum is wrong"):
        checkpoints.latest(tmp_path)


def test_so_is_a_changed_note(tmp_path):
    checkpoints.save(tmp_path, 0, TREE, notes={"accuracy": 0.5})
    position = tmp_path / "0/position/metadata"
    position.write_text(position.read_text().replace("0.5", "0.7"))
    with pytest.raises(ValueError, match="checksum is wrong"):
        checkpoints.latest(tmp_path)


def test_no_damage_to_any_file_gives_other_values(tmp_path):
    checkpoints.save(tmp_path, 0, TREE, notes={"accuracy": 0.5})
    refused = 0
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        whole = path.read_bytes()
        for content in (b"", whole[: len(whole) // 2], bytes(len(whole))):
            path.write_bytes(content)
            try:
                found = checkpoints.latest(tmp_path)
                assert (found.arrays["weights"].tobytes(), found.notes) == (
                    WEIGHTS,
                    {"accuracy": 0.5},
                )
            except ValueError as error:
                refused += 1
                assert "is damaged" in str(error)
        path.write_bytes(whole)
    assert refused >= 9


def test_training_falls_back_to_the_checkpoint_before(tmp_path, messages):
    for step in (1, 2, 3):
        checkpoints.save(tmp_path, step, TREE)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2", "3"]
    flip_a_weight(tmp_path / "3")
    assert checkpoints.latest_intact(tmp_path).step == 2
    assert "3 is damaged" in messages.text
    assert (tmp_path / "3.damaged/position/metadata").exists()


def test_a_newer_format_or_a_denied_read_is_not_taken_for_damage(tmp_path, monkeypatch):
    checkpoints.save(tmp_path, 4, TREE)
    position = tmp_path / "4/position/metadata"
    position.write_text(json.dumps(json.loads(position.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="format version 99"):
        checkpoints.latest_intact(tmp_path)

    def denied(*_, **__):
        raise ValueError("Error opening a file [os_error_code='13']")

    monkeypatch.setattr("orbax.checkpoint.StandardCheckpointHandler.restore", denied)
    with pytest.raises(OSError, match="Permission denied"):
        checkpoints.latest_intact(tmp_path)
    assert position.exists()


def test_what_was_built_on_other_weights_is_not_resumed(tmp_path):
    checkpoints.save(tmp_path, 5, TREE, notes={"origin": "first teacher"})
    assert checkpoints.latest_intact(tmp_path, "first teacher").step == 5
    assert checkpoints.latest_intact(tmp_path, "rebuilt teacher") is None
    checkpoints.save(tmp_path, 1, TREE)
    assert checkpoints.latest(tmp_path).step == 1
