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
from spma_jax.methods import GatfReleased, gatf
from spma_jax.methods._shared.distilled import feature_map
from spma_jax.model.learning.learner import Learner
from spma_jax.settings.incremental import TransportSettings
from spma_jax.settings.run import ModelSettings
from spma_jax.training.task import Task
from tests import tiny
from tests.incremental.methods.planted import batch_of
from tests.incremental.steps import step_terms, untrained
from tests.maths.cases import assert_close
from tests.maths.test_gatf_vectors import V

DIM = 8
INPUTS = np.random.RandomState(0).normal(size=(40, 5)).astype(np.float32)
LABELS = 2 + np.arange(40) % 2
TASK = Task(Dataset(INPUTS, LABELS, 0, None), np.arange(40), np.uint32(1))
KEY, ALL_ROWS = jax.random.key(0), jnp.ones(40, bool)


def learner_of(name, shape=INPUTS.shape[1:], **changes):
    transport = TransportSettings(expansion=4)
    model = ModelSettings(width=16, feature_dim=DIM)
    recipe = tiny.recipe(name, model=model, transport=transport, batch_size=40, **changes)
    return Learner.of(recipe, shape, num_classes=6)


def later_jobs(name, task=TASK, **changes):
    learner = learner_of(name, **changes)
    return untrained(learner, task, before=untrained(learner, TASK)[1])[0]


def later_task(name, task=TASK):
    """The job of a later task, and its snapshot at the start of the first epoch."""
    job = later_jobs(name, task)[0]
    return job, job.start_epoch(job.start, 0) if 0 in job.hooked_epochs else job.start


def embed(job, now, inputs):
    return job.constants(now).old_network.replace(params=now.params).features(inputs)


def reached(job, now, epoch=50):
    """For each term of the loss, the networks that its gradient reaches."""
    rng = np.random.RandomState(0)
    params = jax.tree.map(lambda x: x + 0.1 * rng.normal(size=x.shape), now.params)

    def terms(params):
        return step_terms(job, now, params, INPUTS, LABELS, ALL_ROWS, 0, epoch, KEY)[0]

    def networks(gradients):
        parts = gradients.pop("method") | gradients
        return {name for name, part in parts.items() if optax.tree.norm(part) != 0}

    return {term: networks(each) for term, each in jax.jit(jax.jacrev(terms))(params).items()}


def transport_terms(method, maps, anchor, old, new):
    """All weighted terms but the cross-entropy, on given features."""
    logits, labels = jnp.zeros((len(old), 4)), jnp.full(len(old), 2)
    memory = gatf.Transporting(None, anchor)
    terms = method.loss(batch_of(new, logits, labels, old, params=maps, memory=memory))
    del terms["cross_entropy"]
    return {name: weight * value for name, (weight, value) in terms.items()}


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
    finetuning = later_jobs("gatf@finetuned")[1]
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

    geo, cycle, pairwise = V["top_weights"].tolist()
    method = GatfReleased(anchoring=geo, calibration=geo, cycle=cycle, pairwise=pairwise)
    anchor = transport.AffineMap(V["ema_P"], V["ema_b"])

    def total(params, new):
        return sum(transport_terms(method, params, anchor, V["top_z_old"], new).values())

    value, gradients = jax.jit(jax.value_and_grad(total, (0, 1)))(maps("top_"), V["top_z_new"])
    assert_close(value, V["top_loss"], 1e-4)
    expected = maps("top_grad_"), V["top_grad_z_new"]
    jax.tree.map(lambda ours, theirs: assert_close(ours, theirs, 1e-4), gradients, expected)


@pytest.mark.parametrize(("name", "learns"), [("gatf", True), ("gatf_released", False)])
def test_only_our_residual_learns_a_nonlinear_drift(name, learns):
    method, (job, start) = learner_of(name).method, later_task(name)
    old, unseen = np.random.RandomState(0).normal(size=(2, 512, DIM)).astype(np.float32)
    drift = lambda z: z + np.abs(z[:, :1] + z[:, 1:2])  # noqa: E731
    anchor, optimizer = transport.fit_anchor(old, drift(old)), job.objective.optimizer()

    def calibration(params):
        return transport_terms(method, params["method"], anchor, old, drift(old))["calibration"]

    def step(_, carry):
        params, state = carry
        slopes = jax.grad(calibration)(params)
        norm = optax.tree.norm(slopes)
        updates, state = optimizer.update(slopes, state, params, epoch=5, gradient_norm=norm)
        return optax.apply_updates(params, updates), state

    params, _ = jax.lax.fori_loop(0, 300, step, (start.params, optimizer.init(start.params)))
    adapted = anchor(unseen) + feature_map(params["method"]["residual"], unseen)
    error = np.mean((adapted - drift(unseen)) ** 2)
    affine_error = np.mean((anchor(unseen) - drift(unseen)) ** 2)
    assert error < 0.2 * affine_error if learns else error > 0.95 * affine_error


def test_the_anchor_starts_near_the_identity_and_then_follows_a_moving_average():
    job, now = later_task("gatf_released")
    old = embed(job, now, INPUTS)
    first = now.memory.anchor
    assert_close(first(old), old, 0.15)
    now = now._replace(params=optax.tree.scale(1.5, now.params))
    assert [epoch for epoch in range(15) if epoch in job.hooked_epochs] == [0, 10]
    fresh = transport.fit_anchor(old, embed(job, now, INPUTS), solver="ridge")
    blended = job.start_epoch(now, 10).memory.anchor
    assert_close(blended.matrix, 0.9 * first.matrix + 0.1 * fresh.matrix, 1e-4)
    finetuning = later_jobs("gatf_released@finetuned")[1]
    replaced = finetuning.start_epoch(now, 0).memory.anchor
    assert_close(replaced.matrix, fresh.matrix, 1e-4)


def test_a_task_of_fewer_images_than_features_does_not_flatten_the_old_classes():
    job, now = later_task("gatf", dataclasses.replace(TASK, rows=np.arange(3)))
    assert_close(now.memory.anchor.matrix, np.eye(DIM))
    moved = now._replace(params=optax.tree.scale(1.1, now.params))
    anchor = job.start_epoch(moved, 0).memory.anchor
    assert_close(
        anchor(embed(job, now, INPUTS[:3])),
        embed(job, moved, INPUTS[:3]),
        0.01,
    )


def test_gaussians_are_fitted_to_plain_images_and_their_mirrors(one_block):
    images = np.random.RandomState(0).randint(0, 256, (40, 4, 4, 1), np.uint8)
    task = dataclasses.replace(
        TASK, train=Dataset(images, LABELS, 0, View(crop_padding=2, flip=True))
    )
    _, state = untrained(learner_of("gatf", images.shape[1:], precision="float32"), task)
    both = np.concatenate([images[::2], images[::2, :, ::-1]]) / np.float32(255)
    assert_close(state.memory.means[2], state.network.features(both).mean(0))


def test_even_a_short_run_begins_at_the_full_rate():
    assert learner_of("gatf", epochs=3).first.optimizer.milestones == (1, 1, 2)


@pytest.mark.parametrize(
    ("epochs", "warmup", "milestones", "interval"),
    [(200, 2, (60, 120, 180), 10), (100, 1, (30, 60, 90), 5), (30, 0, (9, 18, 27), 1.5)],
)
def test_the_schedule_scales_with_the_epochs(epochs, warmup, milestones, interval):
    jobs = later_jobs("gatf@finetuned", epochs=epochs)
    phase = jobs[0].objective.phase
    assert (phase.warmup_epochs, phase.optimizer.milestones) == (warmup, milestones)
    assert sorted(jobs[0].hooked_epochs) == np.ceil(interval * np.arange(20)).tolist()
    assert [job.task.epochs for job in jobs] == [epochs, epochs // 2]


def test_sgd_clips_then_decays_then_adds_momentum_and_holds_the_network_in_the_warm_up():
    optimizer = learner_of("gatf").first.make_optimizer()
    params = {"network": jnp.array(100.0), "head": jnp.array(200.0)}
    gradients = {"network": jnp.array(3.0), "head": jnp.array(4.0)}
    updates, state = optimizer.update(
        gradients, optimizer.init(params), params, epoch=1, gradient_norm=5.0
    )
    chex.assert_trees_all_close(updates, {"network": 0.0, "head": -0.1 * 0.9})
    updates, _ = optimizer.update(gradients, state, params, epoch=60, gradient_norm=5.0)
    chex.assert_trees_all_close(updates, {"network": -0.01 * 0.65, "head": -0.01 * 1.9 * 0.9})


def test_clipping_keeps_the_type_of_a_users_bfloat16_weights():
    optimizer, params = (
        learner_of("gatf").first.make_optimizer(),
        {"network": jnp.ones(2, "bfloat16")},
    )
    state = optimizer.init(params)
    _, after = optimizer.update(params, state, params, epoch=60, gradient_norm=jnp.float32(5))
    chex.assert_trees_all_equal_dtypes(after, state)


def test_a_pairwise_term_draws_its_rows_among_the_real_ones():
    mask = jnp.arange(40) < 30
    first, second = (gatf._subsample(jax.random.key(seed), mask, 10) for seed in (0, 1))
    assert first.sum() == first[:30].sum() == 10
    assert (first != second).any()
    assert (gatf._subsample(KEY, mask, 128) == mask).all()
