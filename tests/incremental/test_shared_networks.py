"""The methods that train by LwF train it once."""

import collections

import chex
import pytest

import spma_jax
from tests import tiny

pytestmark = pytest.mark.slow

TRAINED_BY_LWF = ("lwf", "sdc", "ldc", "adc", "dpcr")
FIELDS = {"presets.adc.attack_images": 4, "diagnostics": False}


def trainers(phases):
    return collections.Counter(phase.split("/")[1] for phase in phases if "/first/" not in phase)


def kept(workdir, name):
    return tiny.saved(workdir, f"seed1/{name}/kept").arrays


def test_equal_settings_train_once_and_end_as_they_do_alone(tmp_path, trained_phases, messages):
    methods = (*TRAINED_BY_LWF, "sdc@sigma=1", "ldc@distillation=1", "lwf@momentum=0.5")
    spma_jax.run(tiny.digits(FIELDS | {"methods": ",".join(methods)}), tmp_path / "together")
    assert set(trainers(trained_phases)) == {"lwf", "ldc@distillation=1", "lwf@momentum=0.5"}
    assert f"{len(trained_phases)}/{len(trained_phases)} steps" in messages.text
    assert not (tmp_path / "together/checkpoints/seed1/shared-networks").exists()
    for name in ("sdc", "dpcr"):
        spma_jax.run(tiny.digits(FIELDS | {"methods": name}), tmp_path / "alone")
        chex.assert_trees_all_equal(*(kept(tmp_path / w, name) for w in ("together", "alone")))
        logs = (
            tiny.logged(tmp_path / w, f"seed1/{name}/task3/network") for w in ("together", "alone")
        )
        chex.assert_trees_all_equal(*logs)


def test_the_shared_networks_outlast_a_stop(tmp_path, trained_phases, monkeypatch):
    config = tiny.digits(FIELDS | {"methods": "sdc,ldc"})
    spma_jax.run(config, tmp_path / "whole")
    steps = len(trained_phases)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        tiny.signal_after(patch, steps - 1)
        spma_jax.run(config, tmp_path / "broken")
    spma_jax.run(config, tmp_path / "broken")
    assert len(trained_phases) == 2 * steps
    chex.assert_trees_all_equal(*(kept(tmp_path / w, "ldc") for w in ("whole", "broken")))
