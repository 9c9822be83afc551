"""What a baseline's step and its statistics pass may change, on a network with BatchNorm."""

import chex
import jax
import numpy as np
import optax
import pytest

from spma_jax.data.dataset import Dataset, View
from spma_jax.model.learning.learner import Learner
from spma_jax.settings.run import ModelSettings
from spma_jax.training.task import Task
from tests import tiny
from tests.incremental.steps import step_terms, untrained

pytestmark = pytest.mark.usefixtures("one_block")

ARRAYS = tiny.image_arrays(size=4, per_class=4, classes=4)
DATA = Dataset(ARRAYS["x_train"], ARRAYS["y_train"], 0, View())
FIRST, SECOND = (
    Task(DATA, np.flatnonzero(DATA.labels // 2 == index), np.uint32(index)) for index in (0, 1)
)
SETTINGS = dict(model=ModelSettings(width=4), precision="float32", warmup=0)


def learner_of(name):
    return Learner.of(tiny.recipe(name, **SETTINGS), (4, 4, 3), 4)


def second_task(name):
    """The optimizer, parameters that have moved from the old ones, and each term's gradient."""
    learner, rng = learner_of(name), np.random.RandomState(0)
    (job,), _ = untrained(learner, SECOND, before=untrained(learner, FIRST)[1])
    start = jax.device_put(job.start)
    params = jax.tree.map(lambda x: np.float32(x + rng.normal(0, 0.1, x.shape)), start.params)
    inputs, labels = DATA.inputs[SECOND.rows] / np.float32(255), DATA.labels[SECOND.rows]
    step = inputs, labels, np.ones(8, bool), 0, 0, jax.random.key(0)

    def terms(params):
        return step_terms(job, start, params, *step)

    gradients, batch_stats = jax.jit(jax.jacrev(terms, has_aux=True))(params)
    return job.objective.optimizer(), params, gradients, batch_stats


def test_pass_trains_its_first_task_by_adam_only_if_given_a_rate():
    def first_optimizer(name):
        found = learner_of(name).first.optimizer
        return found.adam, found.learning_rate, found.clip_norm

    assert (
        first_optimizer("pass@first_adam_rate=0") == first_optimizer("finetune") == (False, 0.1, 1)
    )
    assert first_optimizer("pass@first_adam_rate=0.002") == (True, 0.002, 0)


BOTH = {"network", "head"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ewc", {"penalty": {"network"}}),
        ("lwf", {"distillation": BOTH}),
        ("pass", {"distillation": {"network"}, "prototypes": {"head"}}),
        ("efc", {"penalty": {"network"}, "balanced": BOTH}),
    ],
)
@pytest.mark.slow
def test_each_term_has_a_gradient_and_only_efc_freezes_batch_norm(name, expected):
    optimizer, params, gradients, batch_stats = second_task(name)
    reached = {
        term: {part for part, gradient in parts.items() if optax.tree.norm(gradient) > 0}
        for term, parts in gradients.items()
    }
    assert reached == expected | {"cross_entropy": BOTH}

    slopes, state = gradients["cross_entropy"], optimizer.init(params)
    updates, _ = jax.jit(optimizer.update)(
        slopes, state, params, epoch=0, gradient_norm=optax.tree.norm(slopes)
    )
    stem = updates["network"]["backbone"]["stem"]
    moved = [stem["scale"].any(), stem["bias"].any(), batch_stats["backbone"]["stem"]["mean"].any()]
    assert stem["kernel"].any()
    assert moved == [name != "efc"] * 3
    # Weight decay spares the old classes' columns while nothing trains them.
    assert np.any(updates["head"]["kernel"], 0)[:4].tolist() == [name == "pass"] * 2 + [True] * 2


@pytest.mark.parametrize("name", ["ewc", "pass", "efc", "fetril", "fecam", "adc", "dpcr"])
def test_a_statistics_pass_neither_moves_batch_norm_nor_uses_the_batchs(name):
    learner = learner_of(name)
    (job,), first = untrained(learner, FIRST)
    _, state = untrained(learner, SECOND, first)
    chex.assert_trees_all_equal(state.network.batch_stats, job.start.batch_stats)
    chex.assert_trees_all_equal(state.network.params["network"], job.start.params["network"])
    if name != "ewc":
        features = state.network.features(DATA.inputs / np.float32(255))
        means = [features[DATA.labels == label].mean(0) for label in range(4)]
        np.testing.assert_allclose(state.memory.means, means, atol=1e-4)
