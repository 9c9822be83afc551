"""How a user's settings reach their method, and names that only look like hooks."""

import itertools
import json
from dataclasses import asdict, replace

import numpy as np
import pytest

import spma_jax
from spma_jax.data.readers.embedded import read_digits
from spma_jax.experiment.config.loading import to_settings
from spma_jax.experiment.plan import make_plan
from spma_jax.incremental.run import build_strategy, first_task_folder
from spma_jax.model.defaults import registry
from tests import tiny

CODE = """
import dataclasses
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

@dataclasses.dataclass
class OlderNames(spma_jax.Method):
    settings: dict
    weight: float
    start_epoch = 1

    def init_params(self, dim):
        return dim + 1

instance, older_names = Early(), OlderNames({}, 1.0)
"""


@pytest.fixture
def planned(tmp_path):
    def plan(entry):
        settings = replace(to_settings(tiny.digits()), methods=(f"{tmp_path}/mine.py:{entry}",))
        data = read_digits(), {}
        return make_plan(settings, lambda _: data, None).methods[f"mine.py:{entry}"]

    (tmp_path / "mine.py").write_text(CODE)
    return plan


def test_the_constructor_sees_the_configs_values(planned):
    assert planned("Early@weight=4").method.method.weight == 4


def test_a_new_default_needs_no_annotation(planned):
    assert planned("Inherited").preset.weight == 3
    with pytest.raises(ValueError, match="has a setting 'holdout' itself"):
        planned("Reserved")


@pytest.mark.parametrize("entry", ["Overwrites", "instance"])
def test_settings_that_the_config_could_not_change_are_refused(entry, planned):
    with pytest.raises(ValueError, match="only the config gives `settings`"):
        planned(entry)


def test_other_uses_of_a_hooks_name_are_left_alone(planned, messages):
    plan = planned("older_names")
    strategy = build_strategy(plan, (8, 8, 1), 4)
    assert not strategy.training.acts_before(0, None)
    assert strategy.training.own_params({}, 0) == {}
    assert "init_params is a hook only as init_params(self, setup)" in messages.text


def test_values_for_own_methods_become_plain_ones_of_the_fields_type():
    config = spma_jax.get_config("ribbon_shift")
    with config.unlocked(), config.ignore_type():
        config.presets.own.update(anchor=1, weight=np.float32(0.5))
    own = json.loads(json.dumps(asdict(to_settings(config))))["presets"]["own"]
    assert (repr(own["anchor"]), own["weight"]) == ("1.0", 0.5)


def test_methods_share_a_first_tasks_folder_only_if_they_train_it_alike():
    names = [
        *registry("incremental").BASELINES,
        "slca",
        "lda@adapt=True",
        "lwf@head=linear",
        "gatf@first_learning_rate=0.5",
    ]
    firsts = []
    for plan in (tiny.plan(name, precision="float32") for name in names):
        first = build_strategy(plan, (8, 8, 3), 4).first
        firsts.append((first_task_folder(plan, first), (first, plan.preset.holdout)))
    shared = [(a, b) for (x, a), (y, b) in itertools.combinations(firsts, 2) if x == y]
    assert shared
    assert all(a == b for a, b in shared)
