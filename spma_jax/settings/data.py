"""The settings of a data source. A field's comment is its entry in the config reference."""

from typing import Annotated, Literal

from spma_jax.settings.fields import (
    CountOrZero,
    Fraction,
    NonNegative,
    Positive,
    Role,
    Section,
    Seed,
    rule,
    setting,
)
from spma_jax.system.errors import UsageError

_RANGE = rule(lambda ends: not ends or (len(ends) == 2 and ends[0] < ends[1]), "LOW,HIGH")
_SIDE = rule(lambda side: side == 0 or 4 <= side <= 1024, "0, or between 4 and 1024")
_Standardize = Literal["auto", "always", "coarse", "never"]

VIEW = Role.IMAGES | Role.FIXED  # The network was trained on images that look so.
_OF_WEIGHTS = VIEW | Role.FROM_WEIGHTS
_ROW_SCALE = Role.ROWS | Role.FIXED | Role.FILLED_IN


class DataSettings(Section):
    # A folder, archive, .csv or .npz; tfds:NAME, digits or ribbon.
    source: str = setting("tfds:cifar10", Role.PATH | Role.FIXED | Role.RUNNER)
    train_per_class: CountOrZero = 0  # Keeps so many of each class; 0 keeps all.
    test_per_class: CountOrZero = 0  # The same for the test set.
    crop_padding: CountOrZero = setting(0, Role.IMAGES)  # Pads by so many pixels for a random crop.
    flip: bool = setting(False, Role.IMAGES)  # Mirrors training images at random.
    # Subtracted from pixels in 0..1: one value, or three.
    mean: tuple[float, ...] = setting((0.0,), _OF_WEIGHTS)
    std: tuple[Positive, ...] = setting((1.0,), _OF_WEIGHTS)  # Divides them after that.
    stream_above_gb: NonNegative = setting(2.0, Role.LAUNCH)  # Larger data stays off the device.
    image_size: Annotated[int, _SIDE] = setting(0, _OF_WEIGHTS)  # The input's side; 0 chooses.
    min_crop_area: Fraction = setting(0.0, VIEW)  # The least share in a random window; 0 for none.
    trivial_augment: bool = setting(False, Role.IMAGES)  # Applies TrivialAugmentWide, last of all.
    # Held out of a source with no test set; None chooses.
    test_share: Fraction | None = setting(None, Role.ONCE)
    split_seed: Seed = setting(0, Role.ONCE)  # Draws that hold-out, and what the caps keep.
    group_equal: bool = True  # Keeps equal examples on one side of every split.
    sample: Literal["random", "first"] = "random"  # Which examples the caps keep.
    # distinct accepts A beside a; verbatim also leaves spaces alone.
    labels: Literal["checked", "distinct", "verbatim"] = "checked"
    fit: Literal["pad", "crop"] = setting("pad", VIEW)  # How an oblong photo becomes a square.
    # verbatim leaves HDR dim, skips .hif, and accepts dark images.
    pixels: Literal["checked", "verbatim"] = setting("checked", Role.IMAGES)
    # Decodes a large JPEG at down to an eighth of its size, which is several times faster.
    reduce_jpegs: bool = setting(True, VIEW)
    validation: bool = False  # Scores on held-out training images, and reads no test image.
    interpolation: Literal["bilinear", "bicubic"] = setting("bilinear", VIEW)  # Of stored images.
    # Black and white, in deep image files.
    pixel_range: Annotated[tuple[float, ...], _RANGE] = setting((), VIEW | Role.FILLED_IN)
    central_crop: bool = setting(False, VIEW)  # Shows the network the central 7/8, whatever `fit`.
    # If the source has all these classes, keeps only them.
    paper_classes: tuple[str, ...] = setting((), Role.RUN_ONLY)
    # Feature rows; auto gives heads coarse, if they need it.
    standardize: _Standardize = setting("auto", _ROW_SCALE)
    # Refuses feature rows that are far out of scale with the others.
    check_scale: bool = setting(True, Role.ROWS | Role.LAUNCH | Role.ONCE)
    row_mean: tuple[float, ...] = setting((), _ROW_SCALE)  # Subtracted; by default, the mean.
    row_std: tuple[Positive, ...] = setting((), _ROW_SCALE)  # Divides each feature after that.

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
