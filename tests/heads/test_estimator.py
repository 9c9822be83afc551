import numpy as np
import pytest
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from spma_jax import ContinualClassifier
from spma_jax.methods import Lda, RandomRidge
from tests import rows

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, Lda()], ids=["default", "lda"])
def test_it_passes_scikit_learns_checks(method):
    check_estimator(ContinualClassifier(method), on_skip=None)


def test_new_labels_get_sorted_columns_and_repeated_rows_count_again():
    x, numbers = rows.drawn([20] * 4)
    y = np.array(["z", "A", "m", "a"])[numbers]
    stepwise = ContinualClassifier(Lda()).partial_fit(x[:40], y[:40], classes=["A", "q", "z"])
    assert stepwise.predict_proba(x[:1]).round().tolist() == [[0, 0, 1]]
    stepwise.partial_fit(x[30:], y[30:])
    whole = ContinualClassifier(Lda()).fit(np.r_[x[:40], x[30:]], np.r_[y[:40], y[30:]])
    assert stepwise.classes_.tolist() == ["A", "a", "m", "q", "z"]
    found = np.delete(stepwise.decision_function(x), 3, axis=1)
    np.testing.assert_allclose(found, whole.decision_function(x), atol=1e-3)
    assert stepwise.score(x, y) > 0.95


def test_it_works_in_a_pipeline_a_search_and_cross_validation():
    x, y = load_wine(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), ContinualClassifier(RandomRidge(width=100)))
    assert cross_val_score(pipeline, x, y, cv=2).min() > 0.9
    grid = {"continualclassifier__method": [RandomRidge(width=100, penalty=1e9), Lda()]}
    search = GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss").fit(x, y)
    assert isinstance(search.best_estimator_[-1].method, Lda)
    changed = ContinualClassifier(RandomRidge(width=100)).set_params(method__penalty=2.0)
    assert repr(changed.method) == "RandomRidge(width=100, penalty=2.0)"
