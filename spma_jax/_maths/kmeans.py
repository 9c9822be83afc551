"""The clusters of scikit-learn's K-means with ten starts, found faster for many rows."""

import warnings

import numpy as np

_STARTS, _MAX_ITERATIONS = 10, 300
_FEW_VALUES, _MOST_SCORES = 2**20, 2**26
_ROWS_AT_ONCE = 4096
# Far above the error of a float32 inner product, as a share of the two vectors' lengths.
_DOUBT = 1e-5


def cluster(rows: np.ndarray, num_clusters: int, seed: int) -> np.ndarray:
    """Returns the cluster of each (n, d) row, from the best start."""
    from sklearn.cluster import kmeans_plusplus  # It is slow to load.

    num_clusters, points = min(num_clusters, len(rows)), rows.astype(np.float64)
    if rows.size <= _FEW_VALUES or _STARTS * num_clusters * len(rows) > _MOST_SCORES:
        return _by_scikit_learn(points, num_clusters, n_init=_STARTS, random_state=seed)
    points -= points.mean(0)
    squares, rng = np.einsum("nd,nd->n", points, points), np.random.RandomState(seed)
    starts = [
        kmeans_plusplus(points, num_clusters, x_squared_norms=squares, random_state=rng)[0]
        for _ in range(_STARTS)
    ]
    found = _lloyd(points, np.sqrt(squares), np.stack(starts))
    inertias = np.array([squares.sum() - _between(points, clusters) for clusters in found])
    # Several starts may number the same clusters differently. The first of them counts.
    return found[np.argmax(inertias <= inertias.min() + 1e-12 * squares.sum())]


def nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Returns the index of each point's nearest centre."""
    return np.argmin(np.square(centres).sum(1) - 2 * (points @ centres.T), axis=1)


def _lloyd(points: np.ndarray, lengths: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Runs Lloyd's algorithm from all starts together, so that each pass reads the points once.

    One float32 product finds the few points that may change their cluster, and float64 decides.
    """
    scale, num_clusters = lengths.max() or 1.0, starts.shape[1]
    rough, lengths = (points / scale).astype(np.float32), (lengths / scale).astype(np.float32)
    centres, sums = starts.copy(), np.zeros_like(starts)
    clusters = np.full((len(starts), len(points)), -1)
    members = np.zeros((len(starts), num_clusters, len(points)), bool)
    running = list(range(len(starts)))
    for iteration in range(_MAX_ITERATIONS + 1):
        scaled = (centres[running] / scale).astype(np.float32)
        squares = np.square(scaled).sum(2, keepdims=True)
        scores = squares + (np.concatenate(-2 * scaled) @ rough.T).reshape(*scaled.shape[:2], -1)
        doubt = _DOUBT * (squares.max() + 2 * np.sqrt(squares.max()) * lengths)
        candidates = scores <= scores.min(1, keepdims=True) + doubt
        for start, possible in zip(list(running), candidates, strict=True):
            unsettled, moved = np.flatnonzero((possible != members[start]).any(0)), False
            for rows in np.split(unsettled, range(_ROWS_AT_ONCE, len(unsettled), _ROWS_AT_ONCE)):
                block = points[rows]
                clusters[start, rows] = nearest(block, centres[start])
                now = clusters[start, rows] == np.arange(num_clusters)[:, None]
                change = now.astype(np.float64) - members[start][:, rows]
                sums[start] += change @ block
                members[start][:, rows], moved = now, moved or change.any()
            counts = np.bincount(clusters[start], minlength=num_clusters)
            if not counts.all():  # Rare, and scikit-learn has its own way to refill a cluster.
                options = {"init": starts[start], "n_init": 1}
                clusters[start] = _by_scikit_learn(points, num_clusters, **options)
            if counts.all() and moved and iteration < _MAX_ITERATIONS:
                centres[start] = sums[start] / counts[:, None]
            else:
                running.remove(start)
        if not running:
            break
    return clusters


def _between(points: np.ndarray, clusters: np.ndarray) -> float:
    """Returns the part of the centred points' sum of squares that the cluster means explain."""
    members = clusters == np.unique(clusters)[:, None]
    return float(np.sum(np.square(members @ points).sum(1) / members.sum(1)))


def _by_scikit_learn(points: np.ndarray, num_clusters: int, **options: object) -> np.ndarray:
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    # tol=0 runs until every row is nearest to its own mean, as `select_anchors` assumes.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return KMeans(num_clusters, tol=0, max_iter=_MAX_ITERATIONS, **options).fit_predict(points)
