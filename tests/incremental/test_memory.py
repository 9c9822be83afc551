"""Sums that could not fit are refused before any work."""

import pytest

import spma_jax
from spma_jax.training import memory
from tests import rows


@pytest.mark.parametrize(
    ("method", "sizes", "dim", "advice"),
    [
        ("lda", [10] * 2, 30_000, "methods=ncm"),
        ("fecam", [2] * 50, 2048, "methods=lda"),
        ("ranpac@width=30000", [10] * 2, 8, "presets.ranpac.width"),
    ],
)
def test_the_refusal_names_the_setting_that_would_help(
    method, sizes, dim, advice, tmp_path, monkeypatch
):
    monkeypatch.setattr(memory, "host_memory", lambda: 8 * 10**9)
    source = rows.saved(tmp_path / "rows.npz", *rows.drawn(sizes, dim=dim))
    with pytest.raises(ValueError, match=f"GB of memory.*{advice}"):
        spma_jax.run(rows.config(source, (method,)), tmp_path / "run")
    assert not (tmp_path / "run").exists()
