"""The losses of SPMA that take one row at a time, and the sum of its retention terms."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from spma_jax._maths.chart_scoring import ChartMemory, chart_logits, measure
from spma_jax._maths.rows import as_float, as_mask, as_rows, masked_mean, masked_rows, teacher_rows
from spma_jax._maths.sharding import on_any_mesh
from spma_jax.losses._pairwise import Distances, paired


@on_any_mesh
def distillation_loss(
    logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    temperature: float = 2.0,
    new_classes: int = 0,
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> jax.Array:
    """Penalises a change in the softened predictions.

        T^2 mean(KL(softmax(teacher_logits / T) || softmax(logits / T)))

    Args:
      logits: (..., n, classes + new_classes) from the student.
      teacher_logits: (..., n, classes) of the same inputs. They get no gradient, and may be -inf.
      temperature: T.
      new_classes: how many classes the student's head has gained at its end. They are left out
        of its softmax. Static under `jit`.
      where: (..., n) mask of the rows to use.
      axis_name: of the `pmap` or `shard_map` whose devices share the batch.

    Returns:
      A scalar.

    Examples:
      >>> teacher = jnp.array([[2.0, 0]])
      >>> float(distillation_loss(jnp.array([[2.0, 0, 9]]), teacher, new_classes=1))
      0.0
      >>> round(float(distillation_loss(jnp.zeros((1, 2)), teacher)), 3)
      0.444

    References:
      Hinton et al. (2015). SPMA, section 3.4: L_KD in equation 2.
    """
    student, mask = masked_rows("logits", logits, where)
    classes = student.shape[-1]
    if not 0 <= new_classes < classes:
        raise ValueError(f"`new_classes` is {new_classes}, but `logits` has {classes} classes")
    student = student[..., : classes - new_classes]
    teacher = teacher_rows("teacher_logits", teacher_logits, mask, classes - new_classes)
    return temperature**2 * _mean_kl(student / temperature, teacher / temperature, mask, axis_name)


@on_any_mesh
def chart_loss(
    features: ArrayLike,
    teacher_features: ArrayLike,
    memory: ChartMemory,
    *,
    temperature: float = 1.5,
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> jax.Array:
    """Penalises a change in which charts the features belong to.

        T^2 mean(KL(p(z_teacher) || p(z)))

    where p is `charts.chart_probabilities` at the temperature T.

    Args:
      features: (..., n, d) from the student.
      teacher_features: (..., n, d) of the same inputs. They get no gradient.
      memory: the charts of the teacher's features. It gets no gradient.
      temperature: T.
      where: (..., n) mask of the rows to use.
      axis_name: of the `pmap` or `shard_map` whose devices share the batch.

    Returns:
      A scalar.

    Examples:
      >>> from spma_jax.charts import build_chart_memory
      >>> teacher = jnp.array([[0.0], [2], [8], [10]])
      >>> memory = build_chart_memory(teacher, num_charts=2)
      >>> [bool(chart_loss(z, teacher, memory) > 0.1) for z in (teacher + 1, teacher[::-1])]
      [False, True]

    References:
      SPMA, section 3.4: L_chart in equation 2.
    """
    student, mask = masked_rows("features", features, where, memory.means.shape[1])
    teacher = teacher_rows("teacher_features", teacher_features, mask, student.shape[-1])
    student, teacher = (chart_logits(rows, memory, temperature) for rows in (student, teacher))
    return temperature**2 * _mean_kl(student, teacher, mask, axis_name)


@on_any_mesh
def continuation_loss(
    features: ArrayLike,
    memory: ChartMemory,
    *,
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> jax.Array:
    """Penalises features of new data that lie off their best chart, or far along it.

        mean(relu(off - q95 - 0.25 (q95 - q50)) + 0.15 relu(along - q95 - 1.75 (q95 - q50)))

    `off` and `along` are the squared Mahalanobis lengths for each dimension, across the chart and
    in it. Each has its own percentiles q50 and q95, over the rows that the chart was fitted to.

    Args:
      features: (..., n, d) from the student, of the new data.
      memory: the charts of the teacher's features. It gets no gradient.
      where: (..., n) mask of the rows to use.
      axis_name: of the `pmap` or `shard_map` whose devices share the batch.

    Returns:
      A scalar.

    Examples:
      >>> from spma_jax.charts import build_chart_memory
      >>> memory = build_chart_memory(jnp.array([[0.0, 0], [1, 0], [2, 0]]), num_charts=1, rank=1)
      >>> [bool(continuation_loss(jnp.array([row]), memory)) for row in ([2.0, 0], [1.0, 1])]
      [False, True]

    References:
      L_cont in SPMA's equation 1. The formula is from the authors' code.
    """
    rows, mask = _charted(features, memory, where)
    fit = measure(rows, memory)
    normal_limit, normal_spread = _limit_and_spread(memory.normal_quantiles, rows)
    tangent_limit, tangent_spread = _limit_and_spread(memory.tangent_quantiles, rows)
    off = jax.nn.relu(fit.normal - normal_limit - 0.25 * normal_spread)
    along = jax.nn.relu(fit.tangent - tangent_limit - 1.75 * tangent_spread)
    return masked_mean(_at_best_chart(off + 0.15 * along, fit.scores), mask, axis_name)


@on_any_mesh
def support_loss(
    features: ArrayLike,
    memory: ChartMemory,
    *,
    strict: bool = False,
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> jax.Array:
    """Penalises features of new data that no chart explains.

        mean((1 - g) relu(x) + g relu(x - h)),    with g = sigmoid((x / h - 0.5) / 0.2)

    x is a row's best `charts.chart_scores` minus q95, and the margin h is 1.25 (q95 - q50). The
    percentiles are those of the best scores of the rows that the charts were fitted to.

    Args:
      features: (..., n, d) from the student, of the new data.
      memory: the charts of the teacher's features. It gets no gradient.
      strict: sets g to 0, so that rows far outside are not forgiven the margin.
      where: (..., n) mask of the rows to use.
      axis_name: of the `pmap` or `shard_map` whose devices share the batch.

    Returns:
      A scalar.

    Examples:
      >>> from spma_jax.charts import build_chart_memory
      >>> memory = build_chart_memory(jnp.array([[0.0], [1], [2]]), num_charts=1)
      >>> [bool(support_loss(jnp.array([[value]]), memory)) for value in (1.5, 9.0)]
      [False, True]

    References:
      L_support in SPMA's equation 1. The formula is from the authors' code.
    """
    rows, mask = _charted(features, memory, where)
    limit, spread = _limit_and_spread(memory.score_quantiles, rows)
    scores = measure(rows, memory).scores
    excess = jnp.where(mask, _at_best_chart(scores, scores) - limit, 0)
    margin = 1.25 * spread
    gate = jnp.where(strict, 0, jax.nn.sigmoid((excess / margin - 0.5) / 0.2))
    penalties = (1 - gate) * jax.nn.relu(excess) + gate * jax.nn.relu(excess - margin)
    return masked_mean(penalties, mask, axis_name)


@on_any_mesh
def parameter_drift_loss(
    params: chex.ArrayTree, teacher_params: chex.ArrayTree, *, ignore_added: bool = False
) -> jax.Array:
    """Penalises a change in the weights. Each tensor counts equally, whatever its size.

        mean over tensors of mean((w - w_teacher)^2)

    Args:
      params: a pytree of the student's weights.
      teacher_params: a pytree with the same structure and shapes. It gets no gradient.
      ignore_added: leaves out the tensors that only `params` has, such as LoRA's. Each of the
        teacher's must still be there, under the same path. Static under `jit`.

    Returns:
      A scalar.

    Examples:
      >>> params = {"kernel": jnp.full(3, 2.0), "lora": jnp.ones(5)}
      >>> float(parameter_drift_loss(params, {"kernel": jnp.zeros(3)}, ignore_added=True))
      4.0

    References:
      SPMA, section 3.4: L_reg in equation 2.
    """
    message = "`teacher_params` must have the structure and shapes of `params`"
    if ignore_added:
        now, teacher_params = (_by_path(tree) for tree in (params, teacher_params))
        if missing := [path for path in teacher_params if path not in now]:
            raise AssertionError(f"`params` lacks {missing[0]}, which `teacher_params` has")
        params = {path: now[path] for path in teacher_params}
    chex.assert_trees_all_equal_structs(params, teacher_params, custom_message=message)
    chex.assert_trees_all_equal_shapes(params, teacher_params, custom_message=message)
    drifts = jax.tree.map(
        lambda new, old: jnp.mean(jnp.square(as_float(new) - as_float(old))),
        params,
        jax.lax.stop_gradient(teacher_params),
    )
    return jnp.stack(jax.tree.leaves(drifts)).mean()


@on_any_mesh
def retention_loss(
    features: ArrayLike,
    teacher_features: ArrayLike,
    logits: ArrayLike | None,
    teacher_logits: ArrayLike | None,
    memory: ChartMemory | None,
    *,
    distillation_weight: float = 0.9,
    geometry_weight: float = 0.1,
    smoothness_weight: float = 0.05,
    chart_weight: float = 0.0875,
    distillation_temperature: float = 2.0,
    smoothness_temperature: float = 1.0,
    chart_temperature: float = 1.5,
    num_neighbors: int = 6,
    new_classes: int = 0,
    pairs: str = "all",
    return_terms: bool = False,
    where: ArrayLike | None = None,
    axis_name: str | None = None,
) -> Any:
    """Returns the weighted sum of SPMA-OG's four retention terms, on a batch of old examples.

        0.9 distillation_loss + 0.1 geometry_loss + 0.05 smoothness_loss + 0.0875 chart_loss

    The defaults are those of the `spma_og` method. It adds the cross-entropy of the new batch and
    of the old one, and scales this loss down from 1 to 0.1 during the fine-tuning.

    Args:
      features: (..., n, d) from the student.
      teacher_features: (..., n, d) of the same inputs. No teacher argument gets a gradient.
      logits: (..., n, classes), or (..., classes) for one prediction of each example. None, for
        a model with no head, leaves the distillation out.
      teacher_logits: of the same shape but for `new_classes`, or None likewise.
      memory: the charts of the teacher's features. None leaves the chart term out.
      distillation_weight: of `distillation_loss`.
      geometry_weight: of `geometry_loss`.
      smoothness_weight: of `smoothness_loss`.
      chart_weight: of `chart_loss`.
      distillation_temperature: for `distillation_loss`.
      smoothness_temperature: for `smoothness_loss`.
      chart_temperature: for `chart_loss`.
      num_neighbors: for `smoothness_loss`. Static under `jit`.
      new_classes: for `distillation_loss`. Static under `jit`.
      pairs: "all" or "within", as for `geometry_loss`. Static under `jit`.
      return_terms: returns the terms too, for `has_aux=True`. Static under `jit`.
      where: (..., n) mask of the rows to use.
      axis_name: of the `pmap` or `shard_map` whose devices share the batch.

    Returns:
      A scalar. With `return_terms`, it is paired with a dict of the unweighted terms, under
      "distillation", "geometry", "smoothness" and "chart".

    Examples:
      >>> student, teacher = jnp.array([[0.0], [2], [3]]), jnp.array([[0.0], [1], [3]])
      >>> loss, terms = retention_loss(student, teacher, None, None, None, return_terms=True)
      >>> sorted(terms), round(float(terms["geometry"]), 4)
      (['geometry', 'smoothness'], 0.1667)

    References:
      SPMA, equation 2: the bracket that alpha multiplies, without L_reg.
    """
    if (logits is None) != (teacher_logits is None):
        raise ValueError("give both `logits` and `teacher_logits`, or neither")
    mask = as_mask(where, as_rows("features", features).shape[:-1])
    terms = {}
    if logits is not None and teacher_logits is not None:
        by_example = mask.ndim > 1 and as_float(logits).ndim == mask.ndim
        predicted = mask.any(-1) if by_example else mask
        terms["distillation"] = distillation_loss(
            as_rows("logits", logits, leading=predicted.shape),
            teacher_logits,
            temperature=distillation_temperature,
            new_classes=new_classes,
            where=predicted,
            axis_name=axis_name,
        )
    found = Distances.of(paired(features, teacher_features, pairs, mask, axis_name))
    terms["geometry"] = found.geometry()
    terms["smoothness"] = found.smoothness(num_neighbors, smoothness_temperature)
    if memory is not None:
        options: Any = dict(temperature=chart_temperature, where=mask, axis_name=axis_name)
        terms["chart"] = chart_loss(features, teacher_features, memory, **options)
    weights = {
        "distillation": distillation_weight,
        "geometry": geometry_weight,
        "smoothness": smoothness_weight,
        "chart": chart_weight,
    }
    total = sum(weights[name] * term for name, term in terms.items())
    return (total, terms) if return_terms else total


def _by_path(tree: chex.ArrayTree) -> dict[str, jax.Array]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _mean_kl(
    logits: jax.Array, teacher_logits: jax.Array, mask: jax.Array, axis_name: str | None
) -> jax.Array:
    teacher = jax.nn.log_softmax(teacher_logits)
    # A class that the teacher rules out adds nothing, even if its logits are -inf.
    possible = jnp.exp(teacher) != 0
    divergences = optax.losses.kl_divergence_with_log_targets(
        jnp.where(possible, jax.nn.log_softmax(logits), 0), jnp.where(possible, teacher, 0)
    )
    return masked_mean(divergences, mask, axis_name)


def _charted(
    features: ArrayLike, memory: ChartMemory, where: ArrayLike | None
) -> tuple[jax.Array, jax.Array]:
    """Returns the checked features and their mask, which keeps no row if every chart is empty."""
    rows, mask = masked_rows("features", features, where, memory.means.shape[1])
    return rows, mask & jnp.any(memory.counts > 0)


def _at_best_chart(values: jax.Array, scores: jax.Array) -> jax.Array:
    # Not `min`: its gradient looks for the equal entry, and is NaN if XLA recomputes the scores
    # with other rounding.
    return jnp.take_along_axis(values, scores.argmin(-1, keepdims=True), axis=-1)[..., 0]


def _limit_and_spread(quantiles: jax.Array, like: jax.Array) -> tuple[jax.Array, jax.Array]:
    median, limit = jax.lax.stop_gradient(jnp.asarray(quantiles, like.dtype)).T
    return limit, jnp.maximum(limit - median, 1e-3)
