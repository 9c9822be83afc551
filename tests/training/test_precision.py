import json
import os
from types import SimpleNamespace

import pytest

from spma_jax import cli
from spma_jax.model.learning import start
from spma_jax.training.devices import fastest_safe_precision
from tests import tiny
from tests.training import runs

# One block, as in the processes that they launch.
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_block")]


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        (SimpleNamespace(platform="cpu"), "float32"),
        (SimpleNamespace(platform="gpu", compute_capability="7.5"), "float32"),
        (SimpleNamespace(platform="gpu", compute_capability="10.0"), "bfloat16"),
        (SimpleNamespace(platform="gpu", compute_capability="gfx90a"), "float32"),
        (SimpleNamespace(platform="tpu"), "bfloat16"),
    ],
)
def test_the_default_follows_the_hardware(device, expected):
    assert fastest_safe_precision(device) == expected


def test_a_run_records_its_precision_and_keeps_it_on_other_hardware(
    npy_folder, tmp_path, monkeypatch, capsys, one_device
):
    half, full = tmp_path / "half", tmp_path / "full"
    with monkeypatch.context() as accelerator:
        accelerator.setattr(start, "fastest_safe_precision", lambda: "bfloat16")
        tiny.signal_after(accelerator, 3)
        assert runs.train(runs.SHIFT, npy_folder, half) == 75
    assert runs.train(runs.SHIFT, npy_folder, half, {"precision": "float32"}) == 2
    assert "precision was 'bfloat16'" in capsys.readouterr().err

    for workdir, precision in ((half, "bfloat16"), (full, "float32")):
        assert runs.train(runs.SHIFT, npy_folder, workdir) == 0
        assert (
            json.loads((workdir / "results.json").read_text())["runs"][0]["precision"] == precision
        )
    for phase in ("seed7/teacher", "seed7/spma"):
        rounded, exact = (tiny.logged(workdir, phase)[-1]["total"] for workdir in (half, full))
        assert 0 < abs(rounded - exact) < 0.02 * exact
        assert "bfloat16" not in {a.dtype.name for a in tiny.saved(half, phase).arrays.values()}


def test_the_deterministic_switch_joins_the_users_own_flags(tmp_path, monkeypatch, one_device):
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false")
    assert (
        cli.main(["train", *tiny.flags(tmp_path, {"methods": "plain_ft"}), "--deterministic"]) == 0
    )
    (environment,) = json.loads((tmp_path / "config.json").read_text())["environments"]
    expected = "--xla_cpu_enable_fast_math=false --xla_gpu_deterministic_ops=true"
    assert environment["xla_flags"] == os.environ["XLA_FLAGS"] == expected
