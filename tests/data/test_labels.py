"""Spellings of one label merge, and doubtful labels are refused by name."""

import unicodedata

import numpy as np
import pytest

from spma_jax.data import labels
from spma_jax.data.readers.numpy_files import read_npz
from spma_jax.settings.run import DataSettings
from spma_jax.system.errors import UsageError


def _cleaned(*names, mode="checked"):
    return labels.cleaned([np.array(names)], mode, "the source")[0].tolist()


SPELLINGS = [
    ("big cat", "big\xa0cat"),
    ("big cat", " big \t cat "),
    ("cat", "\ufeffcat\u200b"),
    ("Käfer", unicodedata.normalize("NFD", "Käfer")),
    ("fish", "\ufb01sh"),
    ("A1", "\uff21\uff11"),
]
PAIRS = [("Cat", "cat"), ("0", "0.0"), ("01", "1"), ("STRASSE", "Straße"), ("big cat", "bigcat")]


@pytest.mark.parametrize("mode", ["checked", "distinct"])
@pytest.mark.parametrize(("usual", "other"), SPELLINGS)
def test_spaces_and_unicode_forms_merge(usual, other, mode):
    assert _cleaned(other, "dog", usual, mode=mode) == [usual, "dog", usual]
    assert labels.matched([usual, "new"], ["dog", other], mode, "it") == (other, "new")


def test_splits_share_their_spellings():
    splits = [np.array(["\uff11", "2"]), np.array([1, 2]), np.array([], str)]
    found = labels.cleaned(splits, "checked", "it")
    assert [split.tolist() for split in found] == [["1", "2"], ["1", "2"], []]


@pytest.mark.parametrize("pair", PAIRS)
def test_a_doubtful_pair_is_named_with_the_setting_that_lets_it_through(pair):
    for refused in (
        lambda: _cleaned(*pair),
        lambda: labels.matched(pair[:1], pair[1:], "checked", ""),
    ):
        with pytest.raises(UsageError, match=r"data\.labels=distinct") as error:
            refused()
        assert all(repr(name) in str(error.value) for name in pair)
    assert _cleaned(*pair, mode="distinct") == list(pair)
    assert labels.matched(pair[:1], pair[1:], "distinct", "") == pair[:1]
    assert labels.matched(pair, pair, "checked", "") == pair


@pytest.mark.parametrize(
    "cell",
    [
        "cat dog",
        "dog, cat",
        "cat|bird",
        "cat+dog",
        "['a', 'b']",
        '{"choices": ["a", "b"]}',
        "[1, 2]",
    ],
)
def test_several_labels_in_one_are_refused(cell):
    with pytest.raises(UsageError, match="only one class"):
        _cleaned("cat", "dog", cell)
    with pytest.raises(UsageError, match="only one class"):
        labels.matched([cell], ["cat", "dog"], "checked", "it")
    assert _cleaned("cat", "dog", cell, mode="distinct")[-1] == cell


def test_ordinary_names_pass():
    names = [
        "dog",
        "hot dog",
        "tench, Tinca tinca",
        "x2",
        "x²",
        "1",
        "-1",
        "1.5",
        "None",
        "猫\uff08黒\uff09",
    ]
    assert _cleaned(*names) == names


@pytest.mark.parametrize("empty", ["", " ", "\xa0\u200b", "nan"])
def test_an_empty_label_is_refused(empty):
    with pytest.raises(UsageError, match="empty"):
        _cleaned("cat", empty)


def test_format_1_keeps_its_labels():
    names = ["cat", "Cat", "cat ", "", "cat dog", "dog"]
    assert _cleaned(*names, mode="verbatim") == names
    assert labels.matched(["cat "], ["cat"], "verbatim", "it") == ("cat ",)


def test_the_class_names_of_an_array_file_are_labels_too(tmp_path):
    def read(names):
        np.savez(tmp_path / "a.npz", x_train=np.eye(4), y_train=[0, 1] * 2, class_names=names)
        return read_npz(tmp_path / "a.npz", DataSettings()).class_names

    assert read(["cat ", "dog"]) == ("cat", "dog")
    for names, message in ((["cat", "Cat"], "beside the class"), (["cat", ""], "empty label")):
        with pytest.raises(ValueError, match=message):
            read(names)
