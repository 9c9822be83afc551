"""How a user's settings reach their method, and which methods share a first task."""

import itertools
import json
from dataclasses import asdict

import numpy as np
import pytest

import spma_jax
from spma_jax.experiment.config.loading import Objects, to_settings
from spma_jax.experiment.incremental.protocol import Incremental
from spma_jax.experiment.plan import make_plan
from spma_jax.methods import BY_NAME, FOR_PRETRAINED
from spma_jax.model.learning.learner import Learner
from spma_jax.model.recipes.own_method import OwnMethod
from spma_jax.model.recipes.recipe import resolve
from tests import tiny

CODE = """
import spma_jax

class Early(spma_jax.Method):
    class Settings(spma_jax.MethodSettings):
        weight: float = 10.0

    def __init__(self):
        self.weight = self.settings.weight

class Inherited(Early):
    class Settings(Early.Settings):
        weight = 3.0

class Reserved(Early):
    class Settings(Early.Settings):
        holdout = 0.3

class Overwrites(Early):
    def __init__(self):
        self.settings = self.Settings(weight=3)

instance = Early()
"""


@pytest.fixture
def resolved(tmp_path):
    def recipe(entry):
        own = OwnMethod.of(f"{tmp_path}/mine.py:{entry.partition('@')[0]}")
        return resolve(to_settings(tiny.digits()), f"mine.py:{entry}", own)

    (tmp_path / "mine.py").write_text(CODE)
    return recipe


def test_the_constructor_sees_the_configs_values(resolved):
    assert resolved("Early@weight=4").method.weight == 4


def test_a_new_default_needs_no_annotation(resolved):
    assert resolved("Inherited").preset["weight"] == 3
    with pytest.raises(ValueError, match="has a setting 'holdout' itself"):
        resolved("Reserved")


@pytest.mark.parametrize("entry", ["Overwrites", "instance@weight=4"])
def test_settings_that_the_config_could_not_change_are_refused(entry, resolved):
    with pytest.raises(ValueError, match="only the config gives `settings`"):
        resolved(entry)


def test_values_for_own_methods_become_plain_ones_of_the_fields_type():
    config = spma_jax.get_config("ribbon_shift")
    with config.unlocked(), config.ignore_type():
        config.presets.own.update(anchor=1, weight=np.float32(0.5))
    own = json.loads(json.dumps(asdict(to_settings(config))))["presets"]["own"]
    assert (repr(own["anchor"]), own["weight"]) == ("1.0", 0.5)


def test_methods_share_a_first_tasks_folder_only_if_they_train_it_alike():
    names = [
        *(name for name in BY_NAME["incremental"] if name not in FOR_PRETRAINED),
        "slca",
        "lda@adapt=True",
        "lwf@head=linear",
        "gatf@first_learning_rate=0.5",
    ]
    config, firsts = tiny.digits(), []
    plan = make_plan(to_settings(config), Objects.of(config), Incremental.read_data, None)
    for recipe in (tiny.recipe(name, precision="float32") for name in names):
        learner = Learner.of(recipe, (8, 8, 3), 10)
        folder, _ = Incremental(plan).sequence(learner, 1, to_count=True).place(0)
        firsts.append((folder, (learner.first, learner.architecture, recipe.preset["holdout"])))
    shared = [(a, b) for (x, a), (y, b) in itertools.combinations(firsts, 2) if x == y]
    assert shared
    assert all(a == b for a, b in shared)
