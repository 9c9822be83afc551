"""A sweep's long row names stay legible in the figures."""

import itertools

import pytest

from spma_jax.experiment.pool import Pool
from spma_jax.experiment.report import incremental_figures, shift_figures
from spma_jax.experiment.report.drawing import styled, wrapped

CHANGES = "anchor=0.25@final_alpha=1@final_beta=1@falling_rate=True@muon=True@anchor_jitter=0.125"
RUN = dict(
    method="er_kd",
    seed=1,
    metrics={"cka": 0.9, "distance_correlation": 0.8},
    accuracy_matrix=[[0.5] * 3] * 3,
    diagnostics=[{"margin_quantiles": [-1, 0, 1]}],
)
POOL = Pool([], [RUN | {"variant": f"{CHANGES}@rate_factor={n}"} for n in range(12)], 0)


def test_a_name_breaks_between_its_changes_and_loses_nothing():
    assert wrapped("er@anchor=3") == "er@anchor=3"
    assert wrapped("er@learning_rate=1e-05@anchor=3") == "er@learning_rate=1e-05\n@anchor=3"
    assert wrapped("x" * 40) == "x" * 30 + "\n" + "x" * 10


@pytest.mark.parametrize(
    "draw", [shift_figures.geometry, shift_figures.domains, incremental_figures.margin_distribution]
)
def test_every_name_is_whole_on_the_page_and_clear_of_the_others(draw):
    with styled():
        figure = draw(POOL).figure
        figure.draw_without_rendering()
        texts = [text for axes in figure.axes for text in (axes.title, *axes.get_yticklabels())]
        names = [text for text in texts if text.get_text().startswith("er_kd")]
        boxes = [name.get_window_extent() for name in names]
    assert [name.get_text().replace("\n", "") for name in names] == list(POOL.methods)
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
