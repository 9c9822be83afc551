"""Works out which file of a folder has which class, for plain folders and three benchmarks."""

import csv
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import scipy

from spma_jax.data.readers.listing import Finder, composed, is_image, subfolders
from spma_jax.system.errors import UsageError

logger = logging.getLogger(__name__)

ByClass = dict[str, list[Path]]

_TEST_NAMES = ("test", "val", "valid", "validation")
TRAIN_WORDS = ("train", "training", "trainset")
TEST_WORDS = (*_TEST_NAMES, "testing", "eval", "testset", "valset")
_DEVKIT = "ILSVRC2012_devkit_t12/data"


class Layout(NamedTuple):
    train: ByClass
    test: ByClass | None  # None if the folder has no test split


def find_layout(root: Path) -> Layout:
    finder = Finder()
    try:
        layout = _layout(root, finder)
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, scipy.io.matlab.MatReadError) as error:
        raise UsageError(f"cannot list {root}: {type(error).__name__}: {error}") from error
    finder.report(root)
    if not layout.train:
        raise UsageError(f"{root} must hold a folder of images for each class, or x_train.npy")
    return layout


def _layout(root: Path, finder: Finder) -> Layout:
    if (root / "train_test_split.txt").is_file():
        return _cub(root)
    kaggle = root / "ILSVRC/Data/CLS-LOC"
    splits = _by_lower_name(kaggle if kaggle.is_dir() else root)
    if not _has_train_split(splits):
        # As an archive unpacks: one folder, with the data set inside.
        if len(splits) == 1 and _holds_only_folders(*splits.values()):
            (inner,) = splits.values()
            logger.warning(f"{root}: taking {inner.name} for the data set, not for a class")
            return _layout(inner, finder)
        if not splits and any(map(is_image, root.iterdir())):  # one class's own folder
            return Layout({composed(root.resolve().name): finder.images(root)}, None)
        if layout := _named_splits(root, finder):
            return layout
        _refuse_other_splits(root)
        return Layout(_class_folders(root, finder), None)
    train = _class_folders(_inside(splits["train"]), finder)
    if "val" in splits and (labels := _flat_labels(root, splits["val"])):
        return Layout(train, _grouped(labels))
    tests = [splits[name] for name in _TEST_NAMES if name in splits]
    if labelled := [folder for folder in tests if subfolders(folder)]:
        _report_unread(root, splits.values(), splits["train"], labelled[0])
        return Layout(train, _class_folders(_inside(labelled[0]), finder))
    if tests:
        raise UsageError(f"{tests[0]} has no class folders. Sort it into them, or move it away.")
    _report_unread(root, splits.values(), splits["train"])
    return Layout(train, None)


def _named_splits(root: Path, finder: Finder) -> Layout | None:
    """Returns the layout of splits named as Training/ and Testing/ or seg_train/ are, or None."""
    folders = subfolders(root)

    def named(words: tuple[str, ...]) -> list[Path]:
        return [
            f for word in words for f in folders if word in re.split(r"[^a-z]+", f.name.lower())
        ]

    trains, tests = named(TRAIN_WORDS), named(TEST_WORDS)
    if len(trains) != 1 or not tests:
        return None
    train, test = _inside(trains[0]), _inside(tests[0])
    if _holds_only_folders(train) and _by_lower_name(train).keys() & _by_lower_name(test).keys():
        _report_unread(root, folders, trains[0], tests[0])
        return Layout(_class_folders(train, finder), _class_folders(test, finder))
    if {*folders} <= {*trains, *tests}:
        raise UsageError(
            f"{trains[0]} and {tests[0]} look like splits, but have no class folders in common. "
            "Sort their images into class folders, or give a .csv of paths and labels."
        )
    logger.warning(
        f"{root}: {trains[0].name} and {tests[0].name} are taken for classes, not splits"
    )
    return None


def _inside(folder: Path) -> Path:
    """Returns train/train if Kaggle's archive has nested it so, and otherwise the folder."""
    inner = folder / folder.name
    return inner if subfolders(folder) == [inner] and _holds_only_folders(inner) else folder


def _report_unread(root: Path, folders: Iterable[Path], *read: Path) -> None:
    if others := [folder.name for folder in folders if folder not in read]:
        logger.warning(f"{root}: skipped the folders {others}. A test set is named test or val.")


def _by_lower_name(folder: Path) -> dict[str, Path]:
    return {path.name.lower(): path for path in subfolders(folder)}


def _holds_only_folders(folder: Path) -> bool:
    """Returns True if the folder has subfolders and no image of its own."""
    has_images = any(is_image(path) for path in folder.iterdir())
    return not has_images and bool(subfolders(folder))


def _has_train_split(folders: dict[str, Path]) -> bool:
    """Returns True if a folder named train is the training split, and not a class of vehicles."""
    if "train" not in folders:
        return False
    train, has_test = folders["train"], any(name in folders for name in _TEST_NAMES)
    return _holds_only_folders(train) or (has_test and bool(subfolders(train)))


def _refuse_other_splits(root: Path) -> None:
    """Rejects splits such as Day1/ and Day2/, which would be learned as two classes."""
    folders = subfolders(root)
    if folders and all(map(_holds_only_folders, folders)):
        shared = set.intersection(*({path.name for path in subfolders(f)} for f in folders))
        if len(shared) > 1:
            raise UsageError(
                f"each folder in {root} has the subfolders {sorted(shared)[:5]}. If those are the "
                "classes, name the folders above them train and test. If not, move their images up."
            )


def _class_folders(parent: Path, finder: Finder) -> ByClass:
    classes: ByClass = {}
    for folder in finder.class_folders(parent):
        if not (images := finder.images(folder)):
            raise UsageError(
                f"the class folder {folder} holds no image. Put its images in it, or remove it."
            )
        classes.setdefault(composed(folder.name), []).extend(images)
    return classes


def _cub(root: Path) -> Layout:
    is_train = dict(_fields(root / "train_test_split.txt"))
    paths = {number: root / "images" / name for number, name in _fields(root / "images.txt")}
    train, test = (
        _grouped((path, path.parent.name) for key, path in paths.items() if is_train[key] == flag)
        for flag in "10"
    )
    return Layout(train, test)


def _flat_labels(root: Path, val: Path) -> list[tuple[Path, str]]:
    """Returns (path, class) for unsorted ImageNet or Tiny-ImageNet validation images, else []."""
    if (val / "val_annotations.txt").is_file() and [f.name for f in subfolders(val)] == ["images"]:
        rows = _fields(val / "val_annotations.txt")
        return [] if subfolders(val / "images") else [(val / "images" / a, b) for a, b in rows]
    if subfolders(val):
        return []
    if (solution := root / "LOC_val_solution.csv").is_file():
        records = csv.DictReader(solution.read_text("utf-8-sig").splitlines())
        return [(val / f"{r['ImageId']}.JPEG", r["PredictionString"].split()[0]) for r in records]
    if (root / _DEVKIT).is_dir():
        synsets = scipy.io.loadmat(root / _DEVKIT / "meta.mat", simplify_cells=True)["synsets"]
        names = {int(synset["ILSVRC2012_ID"]): synset["WNID"] for synset in synsets}
        truth = (root / _DEVKIT / "ILSVRC2012_validation_ground_truth.txt").read_text().split()
        return [
            (val / f"ILSVRC2012_val_{number:08}.JPEG", names[int(label)])
            for number, label in enumerate(truth, 1)
        ]
    return []


def _fields(path: Path) -> list[tuple[str, str]]:
    """Returns the first two words of each line."""
    rows = [line.split() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    if short := [row for row in rows if len(row) < 2]:
        raise UsageError(f"{path} has a line with only one field: {short[0][0]!r}")
    return [(row[0], row[1]) for row in rows]


def _grouped(pairs: Iterable[tuple[Path, str]]) -> ByClass:
    classes: ByClass = {}
    for path, name in sorted(pairs):
        classes.setdefault(name, []).append(path)
    return classes
