"""Texts, from a user's table to a converted model."""

import csv
import json
import re
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
import tokenizers

import spma_jax
from spma_jax.data.overview import text_digests
from spma_jax.data.readers.text_tables import unlabelled_texts
from spma_jax.data.sources import read_images
from spma_jax.methods import Lda, RandomRidge
from spma_jax.settings.run import DataSettings
from tests import photos
from tests.deploy.commands import command
from tests.texts import encoder

pytestmark = pytest.mark.usefixtures("one_device")

X, Y = encoder.texts(20)
QUERIES, ANSWERS = encoder.texts(4, 1)


def table(path, texts, labels):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([("text", "category"), *zip(texts, labels, strict=True)])
    return path


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return encoder.write(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def model(weights):
    return spma_jax.fit(RandomRidge(width=100), X, Y, backbone=weights)


def test_packed_and_padded_texts_get_berts_features_and_a_long_one_is_cut(model, caplog):
    texts = [*X, "card", "Lost [PAD] CARD", "my loan " * 20, "app " * 200]
    expected = np.stack([encoder.token_states(text).mean(0) for text in texts])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(model.embed(texts, [0] * 64)["features"], expected, atol=1e-5)
    assert "first 80 tokens of 1 longer text(s), such as text 63" in caplog.text
    batch = np.stack([model.preprocess(text) for text in texts[-4:]])
    np.testing.assert_allclose(jax.jit(model.features)(batch), expected[-4:], atol=1e-5)


def test_the_pooling_and_prefix_are_those_that_the_repository_states(tmp_path):
    card = '# Each input text should start with "query: " or "passage: ".'
    folder = encoder.write(tmp_path, "cls_token", ["Pooling"], card)
    for config, prefix in (({}, "query: "), ({"model.text.prefix": "my "}, "my ")):
        model = spma_jax.fit(Lda(), X[::10], Y[::10], backbone=folder, config=config)
        expected = encoder.token_states(prefix + X[1])[0]
        np.testing.assert_allclose(model.embed(X[1:2], [0])["features"][0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("layout", "message"),
    [({"pooling": "max_tokens"}, "pools by"), ({"modules": ["Dense"]}, "a Dense module")],
)
def test_an_encoder_that_computes_something_else_is_refused(tmp_path, layout, message):
    with pytest.raises(ValueError, match=message):
        spma_jax.fit(Lda(), X, Y, backbone=encoder.write(tmp_path, **layout))


def test_strings_are_texts_for_the_usual_encoder_unless_they_name_photos(weights, monkeypatch):
    monkeypatch.setattr("spma_jax.model.fitting.USUAL_TEXT_ENCODER", str(weights))
    classifier = spma_jax.ContinualClassifier(Lda()).fit(X[:40], Y[:40]).partial_fit(X[40:], Y[40:])
    assert classifier.predict(np.array(QUERIES)).tolist() == ANSWERS
    with pytest.raises(ValueError, match=r"a\.jpg"):
        spma_jax.fit(spma_jax.Method(), ["a.jpg", "b.jpg"], [0, 1])


def test_a_saved_model_needs_no_other_file_and_merges_only_with_its_own_encoder(model, tmp_path):
    model.save(tmp_path / "model")
    loaded = spma_jax.load_model(tmp_path / "model")
    assert loaded.classify(QUERIES).labels.tolist() == ANSWERS
    for seed in (0, 1):
        folder = encoder.write(tmp_path / str(seed), seed=seed)
        other = spma_jax.fit(RandomRidge(width=100), QUERIES, ANSWERS, backbone=folder)
        if not seed:
            back = loaded.merge(other).forget(QUERIES, ANSWERS)
            np.testing.assert_allclose(back.classify(X).scores, model.classify(X).scores, atol=1e-3)
    with pytest.raises(ValueError, match="their backbone differs"):
        loaded.merge(other)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["card", " \n"], "text 1 is an empty text"),
        (["card", None], "text 1 must be a text"),
        (["card \ud83d"], "half of a character"),
        ("card", "Put a single one in a list"),
        (np.zeros((2, 80)), "must be a text"),
    ],
)
def test_what_is_no_text_is_named(model, given, message):
    with pytest.raises(ValueError, match=message):
        model.classify(given)


def test_a_script_that_the_encoder_does_not_know_is_named(model, caplog):
    model.classify(X)
    assert not caplog.text
    model.classify(["card", "บัตรหาย"])
    assert "half or more of the words in 1 text(s), such as text 1" in caplog.text


TEXTS = ['one, "two"\nthree', "บัตร 卡", "x" * 200_000]
FILES = {
    "plain.csv": f'text,label\n"one, ""two""\nthree",a\nบัตร 卡,b\n{TEXTS[2]},a\n',
    "excel.csv": "\ufeffsep=;\r\nId;Intent;Message\r\n"
    f'1;a;"one, ""two""\r\nthree"\r\n2;b;บัตร 卡\r\n\r\n3;a;{TEXTS[2]}',
    "lines.jsonl": "\n".join(
        json.dumps({"text": t, "label": y}) for t, y in zip(TEXTS, "aba", strict=True)
    ),
}


def read(path):
    return read_images(DataSettings(str(path), test_share=0.0), tokenize=text_digests)


@pytest.mark.parametrize("name", FILES)
def test_a_table_as_users_save_it(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name].encode())
    train = read(tmp_path / name).train
    assert train.texts.tolist() == TEXTS and train.labels.tolist() == [0, 1, 0]
    assert train.paths[1].endswith(
        {"plain.csv": ":4", "excel.csv": ":5", "lines.jsonl": ":2"}[name]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\nfine,a\n,b\n", r"t\.csv:3 is an empty text"),
        ("text,label\nfine,a\nlost,\n", r"t\.csv:3 has no label"),
        ("text,label\nhi, there,a\nfine,b\n", r"t\.csv:2 has more cells"),
        ("text,label\nhi, there,a\nyes, too,b\n", r"t\.csv:2 has more cells"),
        ('text,label\nfine,a\n"open,b\nnext,a\n', "line 3 has a stray quote"),
        ('text\tlabel\n"lost\ta\nrate\tb\n5"\tc\n', "line 2 has a stray quote"),
        ("subject,label\nfine,a\n", "one column such as 'text'"),
        ("text,label\n", "one for each text"),
    ],
)
def test_a_doubtful_table_is_refused_by_its_line(content, message, tmp_path):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "t.csv")


def test_an_empty_text_in_a_table_of_one_column_keeps_its_row(tmp_path):
    (tmp_path / "t.csv").write_text('text\na\n""\n\nb\n')
    assert [text for _, text in unlabelled_texts(tmp_path / "t.csv")] == ["a", "", "b"]


def test_a_topic_does_not_replace_the_class_folders_of_photos(tmp_path):
    photos.write_classes(tmp_path, ["cat", "dog"], 2)
    (tmp_path / "metadata.csv").write_text("file_name,topic\ncat/00.png,in\ndog/00.png,out\n")
    assert read_images(DataSettings(str(tmp_path))).class_names == ("cat", "dog")


def test_a_folder_of_tables_has_a_test_set(tmp_path):
    table(tmp_path / "train.csv", X, Y), table(tmp_path / "test.csv", QUERIES, ANSWERS)
    assert read(tmp_path).test.texts.tolist() == QUERIES


def test_a_day_of_commands(weights, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    marked = "<script>x</script> " + " ".join([encoder.TOPICS["card"]] * 3)
    table("all.csv", [*X, marked], [*Y, "loan"]), table("new.csv", QUERIES, ANSWERS)
    assert command("check", "all.csv") == 0
    flags = f"--config.model.pretrained={weights}", "--config.presets.random_ridge.width=100"
    train = "train", "--config=texts", "--config.data.source=all.csv", "--workdir=run", *flags
    assert command(*train) == command(*train, "--config.seeds=1,2") == 0
    assert command("report", "run") == 0
    report = Path("run/report.html").read_text()
    assert "&lt;script&gt;" in report and "<h2>Classes</h2>" in report
    assert "CIFAR" not in report and "<img" not in report and "orgetting" not in report
    assert command("export", "run", "--seed=2", "--output=model") == 0

    assert command("review", "model", "--data=all.csv", "--unlabelled=new.csv") == 0
    page = Path("review.html").read_text()
    assert re.search(r"all\.csv:\d+", page)[0] == "all.csv:62" and "new.csv:" in page
    assert "&lt;script&gt;" in page and "<script>" not in page

    table("ask.csv", ["=card pin lost chip", "", "? ! ? ! ?"], [1, 2, 3])
    capsys.readouterr()
    assert (
        command("predict", "model", "ask.csv", "--keep=0.8", "--page=p.html", "--output=p.csv") == 2
    )
    assert "ask.csv:3 is an empty text" in capsys.readouterr().err
    known, unknown = csv.DictReader(Path("p.csv").read_text("utf-8-sig").splitlines())
    assert (known["best_guess"], known["text"]) == ("card", "'=card pin lost chip")
    assert not unknown["label"] and unknown["best_guess"]
    assert "No known class" in Path("p.html").read_text()

    assert command("evaluate", "model", "--data=new.csv", "--report=e.html") == 0
    assert command("update", "model", "--data=new.csv", "--check=all.csv", "--output=more") == 0
    assert command("embed", "more", "--data=new.csv", "--output=f.npz") == 0
    assert np.load("f.npz")["features"].shape == (12, 32)
    assert command("update", "model", "--data=f.npz", "--output=no") == 2
    assert "is not a table of texts" in capsys.readouterr().err


def test_an_onnx_file_takes_tokens_and_rejects_as_python_does(model, tmp_path):
    model.convert("onnx", tmp_path / "m.onnx")
    session, texts = onnxruntime.InferenceSession(tmp_path / "m.onnx"), [*QUERIES, "? ! ? ! ?"]
    notes = session.get_modelmeta().custom_metadata_map
    encoded = tokenizers.Tokenizer.from_str(notes["tokenizer"]).encode_batch(texts)
    found = session.run(None, {"token_ids": np.int32([each.ids for each in encoded])})
    answer, names = model.classify(texts), [output.name for output in session.get_outputs()]
    assert names == ["scores", "familiarity", "probabilities", "is_known"]
    for name, values in zip(names, found, strict=True):
        np.testing.assert_allclose(values, getattr(answer, name), atol=1e-3)
    assert answer.is_known.any() and not answer.is_known[-1]
