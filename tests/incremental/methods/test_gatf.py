"""GATF's objective and optimiser, one step at a time."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from spma_jax import transport
from spma_jax.data.dataset import Dataset, View
from spma_jax.incremental.methods import gatf
from spma_jax.incremental.run import build_strategy
from spma_jax.incremental.task_training import embed, task_gaussians
from spma_jax.settings.incremental import TransportSettings
from spma_jax.settings.run import ModelSettings
from spma_jax.training.procedure import Learner, Step, Task
from tests import tiny
from tests.maths.cases import assert_close
from tests.maths.test_gatf_vectors import V

DIM = 8
INPUTS = np.random.RandomState(0).normal(size=(40, 5)).astype(np.float32)
LABELS = 2 + np.arange(40) % 2
TASK = Task(Dataset(INPUTS, LABELS, 0, None), np.arange(40), 200, 40, np.uint32(1))
KEY, ALL_ROWS = jax.random.key(0), jnp.ones(40, bool)


def strategy(name, **changes):
    transport = TransportSettings(expansion=4)
    model = ModelSettings(width=16, feature_dim=DIM)
    plan = tiny.plan(name, model=model, transport=transport, **changes)
    return build_strategy(plan, INPUTS.shape[1:], num_classes=6)


def later_task(name):
    """The method of a later task, and its learner at the start of the first epoch."""
    built = strategy(name)
    method = built.later[0]
    learner = method.start_task(built.first.start_task(None, TASK), TASK)
    return method, method.start_epoch(learner, TASK, 0) if method.acts_before(0, TASK) else learner


def reached(method, learner, epoch=50):
    """For each term of the loss, the networks that its gradient reaches."""
    rng = np.random.RandomState(0)
    params = jax.tree.map(lambda x: x + 0.1 * rng.normal(size=x.shape), learner.params)

    def terms(params):
        step = Step(INPUTS, LABELS, ALL_ROWS, 0, epoch, KEY, None)
        return method.loss(learner.replace(params=params), step)[1].terms

    return {
        term: {name for name, part in gradients.items() if optax.tree.norm(part) != 0}
        for term, gradients in jax.jit(jax.jacrev(terms))(params).items()
    }


OWN_TASK = {"cross_entropy": {"network", "head"}, "anti_collapse": {"network"}}
ADAGAUSS = OWN_TASK | {"anchoring": {"network", "distiller"}}
GATF = ADAGAUSS | {"calibration": {"residual"}}
RELEASED = GATF | {
    "cycle_new": {"residual"},
    "cycle_old": {"distiller"},
    "pairwise_new": {"residual"},
    "pairwise_old": {"network", "distiller"},
}


@pytest.mark.parametrize(
    ("name", "expected"), [("adagauss", ADAGAUSS), ("gatf", GATF), ("gatf_released", RELEASED)]
)
@pytest.mark.slow
def test_each_term_reaches_exactly_its_networks(name, expected):
    assert reached(*later_task(name)) == expected


def test_in_the_warm_up_no_term_reaches_the_network():
    expected = {term: networks - {"network"} for term, networks in RELEASED.items()}
    assert reached(*later_task("gatf_released"), epoch=1) == expected


def test_adapter_fine_tuning_reaches_the_residual_alone():
    finetuning = strategy("gatf@finetuned").later[1]
    expected = {"calibration": {"residual"}, "anti_collapse": {"residual"}}
    assert reached(finetuning, later_task("gatf")[1]) == expected


def test_the_six_transport_terms_match_the_released_code():
    def maps(prefix):
        return {
            name: {
                layer: {"kernel": V[f"{prefix}{key}_W{n}"], "bias": V[f"{prefix}{key}_b{n}"]}
                for n, layer in enumerate(("first", "last"), 1)
            }
            for name, key in (("distiller", "D"), ("residual", "g"))
        }

    method, (geo, cycle, pairwise) = strategy("gatf_released").later[0], V["top_weights"]
    weights = dict(anchoring=geo, calibration=geo, cycle=cycle, pairwise=pairwise)
    method = dataclasses.replace(method, preset=dataclasses.replace(method.preset, **weights))

    def total(params, new):
        learner = Learner(
            params, {}, gatf.GatfMemory(None, None, transport.AffineMap(V["ema_P"], V["ema_b"]))
        )
        terms = method.transport_terms(learner, V["top_z_old"], new, ALL_ROWS, KEY)
        return sum(method.weight(name) * term for name, term in terms.items())

    value, gradients = jax.jit(jax.value_and_grad(total, (0, 1)))(maps("top_"), V["top_z_new"])
    assert_close(value, V["top_loss"], 1e-4)
    expected = maps("top_grad_"), V["top_grad_z_new"]
    jax.tree.map(lambda ours, theirs: assert_close(ours, theirs, 1e-4), gradients, expected)


@pytest.mark.parametrize(("name", "learns"), [("gatf", True), ("gatf_released", False)])
def test_only_our_residual_learns_a_nonlinear_drift(name, learns):
    method, learner = later_task(name)
    old, unseen = np.random.RandomState(0).normal(size=(2, 512, DIM)).astype(np.float32)
    drift = lambda z: z + np.abs(z[:, :1] + z[:, 1:2])  # noqa: E731
    anchor = transport.fit_anchor(old, drift(old))
    learner, optimizer = (
        learner.replace(memory=learner.memory._replace(anchor=anchor)),
        method.optimizer(),
    )

    def calibration(params):
        current, rows = learner.replace(params=params), jnp.ones(512, bool)
        return 5 * method.transport_terms(current, old, drift(old), rows, KEY)["calibration"]

    def step(_, carry):
        params, state = carry
        slopes = jax.grad(calibration)(params)
        norm = optax.tree.norm(slopes)
        updates, state = optimizer.update(slopes, state, params, epoch=5, gradient_norm=norm)
        return optax.apply_updates(params, updates), state

    params, _ = jax.lax.fori_loop(0, 300, step, (learner.params, optimizer.init(learner.params)))
    error = np.mean((method.adapt(learner.replace(params=params), unseen) - drift(unseen)) ** 2)
    affine_error = np.mean((anchor(unseen) - drift(unseen)) ** 2)
    assert error < 0.2 * affine_error if learns else error > 0.95 * affine_error


def test_the_anchor_starts_near_the_identity_and_then_follows_a_moving_average():
    method, learner = later_task("gatf_released")
    old = embed(method.network, learner, INPUTS)
    first = learner.memory.anchor
    assert_close(first(old), old, 0.15)
    learner = learner.replace(params=optax.tree.scale(1.5, learner.params))
    assert [epoch for epoch in range(15) if method.acts_before(epoch, TASK)] == [0, 10]
    fresh = transport.fit_anchor(old, embed(method.network, learner, INPUTS), solver="ridge")
    blended = method.start_epoch(learner, TASK, 10).memory.anchor
    assert_close(blended.matrix, 0.9 * first.matrix + 0.1 * fresh.matrix, 1e-4)
    finetuning = strategy("gatf_released@finetuned").later[1]
    replaced = finetuning.start_epoch(learner, TASK, 0).memory.anchor
    assert_close(replaced.matrix, fresh.matrix, 1e-4)


def test_a_task_of_fewer_images_than_features_does_not_flatten_the_old_classes():
    method, learner = later_task("gatf")
    few = dataclasses.replace(TASK, rows=np.arange(3))
    assert_close(method.start_epoch(learner, few, 0).memory.anchor.matrix, np.eye(DIM))
    moved = learner.replace(params=optax.tree.scale(1.1, learner.params))
    anchor = method.start_epoch(moved, few, 0).memory.anchor
    assert_close(
        anchor(embed(method.network, learner, INPUTS[:3])),
        embed(method.network, moved, INPUTS[:3]),
        0.01,
    )


def test_gaussians_are_fitted_to_plain_images_and_their_mirrors():
    images = np.random.RandomState(0).randint(0, 256, (40, 4, 4, 1), np.uint8)
    task = dataclasses.replace(
        TASK, train=Dataset(images, LABELS, 0, View(crop_padding=2, flip=True))
    )
    method = strategy("gatf").first
    learner = method.start_task(None, task)
    both = np.concatenate([images[::2], images[::2, :, ::-1]]) / 255
    assert_close(
        task_gaussians(method.network, learner, task, num_classes=6).means[2],
        embed(method.network, learner, both).mean(0),
    )


def test_even_a_short_run_begins_at_the_full_rate():
    assert strategy("gatf", epochs=3).first.optimizer_settings.milestones == (1, 1, 2)


@pytest.mark.parametrize(
    ("epochs", "warmup", "milestones", "interval"),
    [(200, 2, (60, 120, 180), 10), (100, 1, (30, 60, 90), 5), (30, 0, (9, 18, 27), 1.5)],
)
def test_the_schedule_scales_with_the_epochs(epochs, warmup, milestones, interval):
    built = strategy("gatf@finetuned", epochs=epochs)
    method = built.later[0]
    assert (method.warmup_epochs, method.optimizer_settings.milestones) == (warmup, milestones)
    refreshed = [epoch for epoch in range(epochs) if method.refreshes_anchor(epoch)]
    assert refreshed == np.ceil(interval * np.arange(20)).tolist()
    assert [training.epochs for training in built.later] == [epochs, epochs // 2]


def test_sgd_clips_then_decays_then_adds_momentum_and_holds_the_network_in_the_warm_up():
    optimizer = strategy("gatf").first.optimizer()
    params = {"network": jnp.array(100.0), "head": jnp.array(200.0)}
    gradients = {"network": jnp.array(3.0), "head": jnp.array(4.0)}
    updates, state = optimizer.update(
        gradients, optimizer.init(params), params, epoch=1, gradient_norm=5.0
    )
    chex.assert_trees_all_close(updates, {"network": 0.0, "head": -0.1 * 0.9})
    updates, _ = optimizer.update(gradients, state, params, epoch=60, gradient_norm=5.0)
    chex.assert_trees_all_close(updates, {"network": -0.01 * 0.65, "head": -0.01 * 1.9 * 0.9})


def test_clipping_keeps_the_type_of_a_users_bfloat16_weights():
    optimizer, params = strategy("gatf").first.optimizer(), {"network": jnp.ones(2, "bfloat16")}
    state = optimizer.init(params)
    _, after = optimizer.update(params, state, params, epoch=60, gradient_norm=jnp.float32(5))
    chex.assert_trees_all_equal_dtypes(after, state)


def test_a_pairwise_term_draws_its_rows_among_the_real_ones():
    mask = jnp.arange(40) < 30
    first, second = (gatf._subsample(jax.random.key(seed), mask, 10) for seed in (0, 1))
    assert first.sum() == first[:30].sum() == 10
    assert (first != second).any()
    assert (gatf._subsample(KEY, mask, 128) == mask).all()
