"""The baselines of the shift protocol. Each is SPMA-OG's objective with other weights."""

from spma_jax.methods.spma import SpmaOg


class PlainFt(SpmaOg):
    """Fine-tunes on the shifted data alone: the SPMA paper's lower bound.

    Paper:
      Kobs, 2026.

    Stores:
      Nothing.

    Example:
      model = spma_jax.fit(PlainFt(), x, y).update(x_shifted, y_shifted)
    """

    class Settings(SpmaOg.Settings):
        replay = 0
        anchor = distillation = geometry = smoothness = chart = drift = 0.0
        final_alpha = final_beta = 1.0


class L2Sp(PlainFt):
    """Pulls the weights towards the teacher's: L2-SP.

    Paper:
      Li, Grandvalet and Davoine, 2018.

    Stores:
      Nothing.

    Departures:
      - It starts from the teacher with its head, since the classes stay the same. With LoRA or
        adapters, it acts on those parameters.

    Example:
      model = spma_jax.fit(L2Sp(), x, y).update(x_shifted, y_shifted)
    """

    class Settings(PlainFt.Settings):
        l2_sp = 0.1


class WiseFt(PlainFt):
    """Averages the fine-tuned weights with the teacher's: WiSE-FT.

    Paper:
      Wortsman et al., 2022.

    Stores:
      Nothing.

    Departures:
      - As for `l2_sp`.

    Example:
      model = spma_jax.fit(WiseFt(), x, y).update(x_shifted, y_shifted)
    """

    class Settings(PlainFt.Settings):
        teacher_share = 0.5


class LpFt(PlainFt):
    """Trains the head first, and then everything: LP-FT.

    Paper:
      Kumar et al., 2022.

    Stores:
      Nothing.

    Departures:
      - As for `l2_sp`.

    Example:
      model = spma_jax.fit(LpFt(), x, y).update(x_shifted, y_shifted)
    """

    class Settings(PlainFt.Settings):
        probe_share = 0.5


class Er(PlainFt):
    """Replays stored examples beside the new ones: experience replay.

    Paper:
      Chaudhry et al., 2019.

    Stores:
      Exemplars.

    Example:
      model = spma_jax.fit(Er(), x, y).update(x_shifted, y_shifted)
    """

    class Settings(PlainFt.Settings):
        replay = 512
        anchor = 1.0


class AnchorCe(Er):
    """`Er` that replays half as many exemplars, as in the SPMA paper.

    Paper:
      Kobs, 2026.

    Stores:
      Exemplars.

    Example:
      model = spma_jax.fit(AnchorCe(), x, y).update(x_shifted, y_shifted)
    """

    class Settings(Er.Settings):
        replay = 256


class ErKd(SpmaOg):
    """Replay with distillation: `SpmaOg` without its geometry.

    Paper:
      After Hinton et al., 2015.

    Stores:
      Exemplars.

    Example:
      model = spma_jax.fit(ErKd(), x, y).update(x_shifted, y_shifted)
    """

    class Settings(SpmaOg.Settings):
        geometry = smoothness = chart = drift = 0.0


class ShiftDerPlusPlus(Er):
    """Replay that also keeps the teacher's logits: DER++.

    Paper:
      Buzzega et al., 2020; aimagelab/mammoth.

    Stores:
      Exemplars.

    Departures:
      - It replays the exemplars that all shift methods share, with the teacher's logits. The source
        keeps a reservoir of augmented images, with logits from along the training.

    Example:
      model = spma_jax.fit(ShiftDerPlusPlus(), x, y).update(x_shifted, y_shifted)
    """

    class Settings(Er.Settings):
        anchor = 0.5
        logit_matching = 0.2
