"""TFDS's stock CIFAR-10 builder, on a small fabricated archive served from this machine."""

import functools
import hashlib
import http.server
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from spma_jax.data.readers import tfds as tfds_source
from spma_jax.data.readers.photos import Framing
from spma_jax.data.sources import read_images
from spma_jax.settings.incremental import IncrementalData
from spma_jax.settings.run import DataSettings
from tests import tiny

pytestmark = pytest.mark.slow

NAMES = tuple(f"class {label}" for label in range(10))
IMAGES = np.random.RandomState(0).randint(0, 256, (60, 32, 32, 3), np.uint8)
LABELS = np.arange(60, dtype=np.uint8) % 10


def write_archive(folder):
    batches = folder / "cifar-10-batches-bin"
    batches.mkdir()
    (batches / "batches.meta.txt").write_text("\n".join(NAMES) + "\n\n")
    records = np.column_stack([LABELS, IMAGES.transpose(0, 3, 1, 2).reshape(60, -1)])
    files = [f"data_batch_{number}.bin" for number in range(1, 6)] + ["test_batch.bin"]
    for name, rows in zip(files, np.split(records, 6), strict=True):
        (batches / name).write_bytes(rows.tobytes())
    with tarfile.open(folder / "cifar-10-binary.tar.gz", "w:gz") as archive:
        archive.add(batches, batches.name)
    return folder / "cifar-10-binary.tar.gz"


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """Points the builder at a loopback server, and away from every other host."""
    tfds = pytest.importorskip("tensorflow_datasets")
    pytest.importorskip("tensorflow")
    from tensorflow_datasets.core.utils import gcs_utils
    from tensorflow_datasets.image_classification.cifar import Cifar10

    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)
    # TFDS reads TFDS_DATA_DIR only at import, and the user's own folder must stay untouched.
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    path = write_archive(tmp_path)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        url = f"http://127.0.0.1:{server.server_port}/{path.name}"
        stock, checksum = Cifar10._cifar_info.fget, hashlib.sha256(path.read_bytes()).hexdigest()
        known = tfds.download.checksums.UrlInfo(path.stat().st_size, checksum, path.name)
        monkeypatch.setattr(Cifar10, "_cifar_info", property(lambda b: stock(b)._replace(url=url)))
        monkeypatch.setattr(Cifar10, "url_infos", {url: known})
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield path
        server.shutdown()


def numbering_only_train(reader, name, number, numbered=tfds_source._Reader._numbered):
    assert name == "train"
    return numbered(reader, name, number)


def test_downloads_once_and_keeps_the_original_order(archive, monkeypatch):
    for _ in range(2):
        domain = read_images(DataSettings(source="tfds:cifar10"))
        assert domain.class_names == NAMES
        np.testing.assert_array_equal(domain.train.inputs, IMAGES[:50])
        np.testing.assert_array_equal(domain.train.labels, LABELS[:50])
        np.testing.assert_array_equal(domain.test.inputs, IMAGES[50:])
        archive.unlink(missing_ok=True)
    assert (archive.parent / "tfds/cifar10").is_dir()

    monkeypatch.setattr(tfds_source._Reader, "_numbered", numbering_only_train)
    domain = read_images(DataSettings(source="tfds:cifar10", validation=True))
    assert (len(domain.train.labels), len(domain.test.labels)) == (40, 10)


@pytest.mark.parametrize("splits", [("train",), ("train", "validation", "test")])
def test_a_set_of_many_sizes_with_other_keys_and_splits(archive, monkeypatch, splits):
    import tensorflow_datasets as tfds

    class Shades(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")
        pkg_dir_path = tfds.core.Path(archive.parent)

        def _info(self):
            kinds = tfds.features.ClassLabel(names=["dark", "unused", "light"])
            features = tfds.features.FeaturesDict({"photo": tfds.features.Image(), "kind": kinds})
            return tfds.core.DatasetInfo(
                builder=self, features=features, supervised_keys=("photo", "kind")
            )

        def _split_generators(self, manager):
            return {split: self._generate_examples(split) for split in splits}

        def _generate_examples(self, split):
            for row in range(10):
                photo = np.full((9 + row, 12, 3), 200 * (row % 2), np.uint8)
                yield row, {"photo": photo, "kind": -1 if split == "test" else 2 * (row % 2)}

    monkeypatch.setattr(tfds, "builder", lambda name: Shades())
    domain = read_images(
        DataSettings(source="tfds:cifar10", image_size=6, fit="crop", group_equal=False)
    )
    assert domain.class_names == ("dark", "light")
    assert domain.test.inputs.shape == (2 if len(splits) == 1 else 10, 6, 6, 3)
    for split in (domain.train, domain.test):
        np.testing.assert_array_equal(split.inputs.mean((1, 2, 3)), 200 * split.labels)
    whole = IncrementalData("tfds:cifar10", image_size=7, min_crop_area=0.5, whole_photo=True)
    photos = (np.full((9 + row, 12, 3), 200 * (row % 2), np.uint8) for row in range(10))
    expected = {Framing(margin=2).resized(photo, (12, 12, 3)).tobytes() for photo in photos}
    assert {image.tobytes() for image in read_images(whole).train.inputs} <= expected


def test_a_failed_download_says_how_to_use_local_data(archive):
    archive.unlink()
    with pytest.raises(ValueError, match=r"(?s)cannot download.*TFDS_DATA_DIR.*FILE\.npz"):
        read_images(DataSettings(source="tfds:cifar10"))


def test_only_the_chosen_images_are_decoded(archive, monkeypatch):
    decoded, eight_bit = [], tfds_source._eight_bit
    monkeypatch.setattr(tfds_source, "_eight_bit", lambda a: decoded.append(a) or eight_bit(a))
    settings = DataSettings(
        "tfds:cifar10", train_per_class=2, paper_classes=NAMES[3:5], sample="first"
    )
    domain = read_images(settings)
    np.testing.assert_array_equal(domain.train.inputs, IMAGES[[3, 4, 13, 14]])
    np.testing.assert_array_equal(domain.test.inputs, IMAGES[[53, 54]])
    assert len(decoded) == 6


def test_jobs_that_start_together_prepare_the_set_once(archive, monkeypatch):
    from tensorflow_datasets.image_classification.cifar import Cifar10

    calls, generators = [], Cifar10._split_generators

    def counted(builder, dl_manager):
        calls.append(builder)
        return generators(builder, dl_manager)

    monkeypatch.setattr(Cifar10, "_split_generators", counted)
    with ThreadPoolExecutor(3) as pool:
        domains = list(pool.map(read_images, [DataSettings("tfds:cifar10")] * 3))
    assert len(calls) == 1
    for domain in domains:
        np.testing.assert_array_equal(domain.train.inputs, IMAGES[:50])


def test_the_data_folder_may_be_a_bucket(archive, bucket, monkeypatch):
    """TensorFlow reads the records itself, so a local builder stands in for that part."""
    import tensorflow_datasets as tfds

    read_images(DataSettings("tfds:cifar10"))
    local = tfds.builder("cifar10")
    bucket.objects["ours/cifar10/dataset_info.json"] = b"{}"
    remote = mock.Mock(wraps=local, data_dir="gs://ours/cifar10", info=local.info)
    monkeypatch.setattr(tfds, "builder", lambda name: remote)
    np.testing.assert_array_equal(
        read_images(DataSettings("tfds:cifar10")).test.inputs, IMAGES[50:]
    )


def test_a_mistyped_name_is_refused_and_the_users_tensorflow_is_left_alone(archive, monkeypatch):
    calls = []
    monkeypatch.setattr("tensorflow.config.set_visible_devices", lambda *call: calls.append(call))
    with pytest.raises(ValueError, match="Did you mean 'cifar10'"):
        read_images(DataSettings(source="tfds:cifar-10"))
    assert not calls


def test_the_cloud_bucket_is_switched_off_before_a_builder_exists(archive, monkeypatch):
    from tensorflow_datasets.core.utils import gcs_utils

    def builder(name):
        raise RuntimeError(f"bucket off: {gcs_utils._is_gcs_disabled}")

    monkeypatch.setattr("tensorflow_datasets.builder", builder)
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", False)
    with pytest.raises(ValueError, match="bucket off: True"):
        read_images(DataSettings(source="tfds:cifar10"))
    assert not gcs_utils._is_gcs_disabled


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(ValueError, match=r"pip install .*tfds,tensorflow"):
        read_images(DataSettings(source="tfds:cifar10"))


def test_a_run_on_other_data_never_imports_tensorflow(tmp_path):
    code = "import sys; from spma_jax import cli; cli.main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", code, "train", *tiny.flags(tmp_path, {"methods": "plain_ft"})]
    loaded = set(subprocess.check_output(command, text=True).split())
    assert tiny.metrics(tmp_path)
    assert not loaded & {"tensorflow", "tensorflow_datasets"}
