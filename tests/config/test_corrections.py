"""A corrected config, in new workdirs and in those from before the correction."""

import dataclasses

import pytest

import spma_jax
from spma_jax.config.corrections import as_begun
from spma_jax.config.loading import to_settings
from tests import tiny

OLD, NEW = "timm/resnet18.a1_in1k", "timm/resnet18.tv_in1k"


def test_only_the_configs_own_value_gives_way_to_the_stored_one():
    config = spma_jax.get_config("cub200_incremental")
    before = {"model": {"pretrained": OLD}, "presets": {"efc": {"learning_rate": 1e-4}}}
    record = {"config": before, "identity": {"shared": {}, "ldc@epochs=3": {}}}

    def resolved(record, *flags):
        found = as_begun(to_settings(config), record, flags)
        return found.model.pretrained, found.presets.ldc.map_ridge, found.presets.efc.learning_rate

    fresh = dataclasses.asdict(to_settings(config))
    assert resolved(None) == resolved(record | {"config": fresh}) == (NEW, 0.01, 1e-5)
    assert resolved(record) == (OLD, 0, 1e-5)
    assert resolved(record, "model.pretrained")[0] == NEW
    config.model.pretrained = "mine"
    assert resolved(record)[0] == "mine"


@pytest.mark.slow
def test_finetune_learns_its_last_task_but_an_older_workdir_goes_on_as_it_began(tmp_path):
    def last_task(workdir, **changes):
        fields = {"methods": "finetune", "epochs": 40, "model.width": 128}
        run = spma_jax.run(tiny.digits(fields | changes), tmp_path / workdir)["runs"][-1]
        return run["accuracy_matrix"][-1][-1]

    assert last_task("new") > 0.6
    assert last_task("old", softmax_over="task", seeds=2) < 0.3
    assert last_task("old") < 0.3
