"""The settings of a data source. A field's comment is its entry in the config reference."""

from typing import Annotated

from spma_jax.settings.fields import (
    CountOrZero,
    Fraction,
    NonNegative,
    Positive,
    Rule,
    Section,
    Seed,
    one_of,
)
from spma_jax.system.errors import UsageError

_RANGE = Rule(lambda ends: not ends or (len(ends) == 2 and ends[0] < ends[1]), "LOW,HIGH")
_Standardize = Annotated[str, one_of("auto", "always", "coarse", "never")]
_IMAGE_SIZE = Rule(lambda side: side == 0 or 4 <= side <= 1024, "0, or between 4 and 1024")
_Labels = Annotated[str, one_of("checked", "distinct", "verbatim")]
_Pixels = Annotated[str, one_of("checked", "verbatim")]


class DataSettings(Section):
    source: str = "tfds:cifar10"  # A folder, archive, .csv or .npz; tfds:NAME, digits or ribbon.
    train_per_class: CountOrZero = 0  # Keeps so many of each class; 0 keeps all.
    test_per_class: CountOrZero = 0  # The same for the test set.
    crop_padding: CountOrZero = 0  # Pads training images by so many pixels, and crops at random.
    flip: bool = False  # Mirrors training images at random.
    mean: tuple[float, ...] = (0.0,)  # Subtracted from pixels in 0..1: one value, or three.
    std: tuple[Positive, ...] = (1.0,)  # Divides them after that.
    stream_above_gb: NonNegative = 2.0  # Images that take more than this stay off the device.
    image_size: Annotated[int, _IMAGE_SIZE] = 0  # The side of the network's input; 0 chooses.
    min_crop_area: Fraction = 0.0  # Trains on random windows of at least this share; 0 for none.
    trivial_augment: bool = False  # Applies TrivialAugmentWide, after the crop and the flip.
    test_share: Fraction | None = None  # Held out of a source with no test set; None chooses.
    split_seed: Seed = 0  # Draws that hold-out, and the examples that the caps keep.
    group_equal: bool = True  # Keeps equal examples on one side of every split.
    sample: Annotated[str, one_of("random", "first")] = "random"  # Which examples the caps keep.
    labels: _Labels = "checked"  # distinct accepts A beside a; verbatim also leaves spaces alone.
    fit: Annotated[str, one_of("pad", "crop")] = "pad"  # How an oblong photo becomes a square.
    pixels: _Pixels = "checked"  # verbatim leaves HDR dim, skips .hif, and accepts dark images.
    validation: bool = False  # Scores on held-out training images, and reads no test image.
    interpolation: Annotated[str, one_of("bilinear", "bicubic")] = "bilinear"  # Of stored images.
    pixel_range: Annotated[tuple[float, ...], _RANGE] = ()  # Black and white, in deep image files.
    central_crop: bool = False  # Shows the network the central 7/8, whatever `fit` says.
    paper_classes: tuple[str, ...] = ()  # If the source has all these classes, keeps only them.
    standardize: _Standardize = "auto"  # Feature rows; auto gives heads coarse, if they need it.
    check_scale: bool = True  # Refuses feature rows that are far out of scale with the others.
    row_mean: tuple[float, ...] = ()  # Subtracted from each feature; by default its training mean.
    row_std: tuple[Positive, ...] = ()  # Divides it after that.

    @property
    def stored_side(self) -> int:
        """The side of stored images: with a border, 256 px for an input of 224."""
        if self.crops_a_window and not self.image_size:
            field = "min_crop_area" if self.min_crop_area else "central_crop"
            raise UsageError(f"data.{field} needs a data.image_size")
        side = self.image_size * 8 // 7 if self.has_border else self.image_size
        return side + 2 * self.margin

    @property
    def margin(self) -> int:
        """The pixels on each side of that square, which hold the ends of an oblong photo."""
        return 0

    @property
    def crops_a_window(self) -> bool:
        return bool(self.min_crop_area or self.central_crop)

    @property
    def crops_centre(self) -> bool:
        """True if an oblong photo is cut to its central square, and False if it is kept whole."""
        return self.fit == "crop" or self.central_crop or bool(self.margin)

    @property
    def has_border(self) -> bool:
        """True if the stored square is larger than the input, which is then its central 7/8."""
        return self.crops_a_window and self.crops_centre

    @property
    def is_augmented(self) -> bool:
        return bool(self.crop_padding or self.flip or self.trivial_augment or self.min_crop_area)
