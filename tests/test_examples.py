import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def test_the_nnx_example_learns_the_new_data_and_keeps_the_old():
    scores = runpy.run_path(ROOT / "examples/finetune_nnx.py")["main"]()
    plain, spma_og = scores["plain fine-tuning"], scores["SPMA-OG"]
    assert scores["teacher"]["new"] < 0.5 < 0.9 < spma_og["new"]
    assert plain["old"] < 0.7 < 0.9 < spma_og["old"]
    assert spma_og["cka"] > plain["cka"] + 0.1


def test_the_nnx_example_learns_new_classes_and_transport_keeps_the_old():
    scores = runpy.run_path(ROOT / "examples/new_classes_nnx.py")["main"]()
    assert scores["with transport"] > max(0.8, scores["without"] + 0.1)


def test_the_sharded_transformer_keeps_more_english_with_the_retention_loss():
    scores = runpy.run_path(ROOT / "examples/finetune_transformer.py")["main"](steps=150)
    teacher, plain, held = scores.values()
    assert max(plain["code"], held["code"]) < teacher["code"] - 0.2
    assert held["english"] < plain["english"] - 0.05
    assert held["cka"] > plain["cka"]
