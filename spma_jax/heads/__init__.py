"""Classifiers that are solved from sums of features, and so learn, merge and forget exactly.

Each function takes JAX's arrays, also under `jit` and on a mesh. Given only NumPy's, it runs on
the host in their precision.

Examples:
  >>> import jax.numpy as jnp
  >>> sums = add(start(2, 1), jnp.array([[0.0], [2], [8], [9]]), jnp.array([0, 0, 1, 1]))
  >>> scores(solve_lda(sums), jnp.array([[1.0], [7]])).argmax(1).tolist()
  [0, 1]
"""

from spma_jax.heads._solved import Cosine, Linear, Whitened, scores
from spma_jax.heads._solvers import solve_fecam, solve_lda, solve_ncm, solve_ridge
from spma_jax.heads._sums import Deviations, Sums, add, merge, regroup, remove, start
from spma_jax.heads._widened import random_layer, solve_random_ridge, widen

__all__ = ["Cosine", "Deviations", "Linear", "Sums", "Whitened"]
__all__ += ["add", "merge", "random_layer", "regroup", "remove", "scores", "start", "widen"]
__all__ += ["solve_fecam", "solve_lda", "solve_ncm", "solve_random_ridge", "solve_ridge"]
