"""The registry of shift methods.

Each is a setting of SPMA's one objective, or a subclass of `Method`, whose loss joins replay.
"""

from dataclasses import replace

from spma_jax.shift.methods.spma import SPMA, SPMA_OG, SPMA_PLUS, SpmaSettings

METHODS = {
    "plain_ft": SpmaSettings(),
    "l2_sp": SpmaSettings(l2_sp=0.1),
    "wise_ft": SpmaSettings(teacher_share=0.5),
    "lp_ft": SpmaSettings(probe_share=0.5),
    "anchor_ce": SpmaSettings(replay=256, anchor=1.0),
    "er": SpmaSettings(replay=512, anchor=1.0),
    "er_kd": replace(SPMA_OG, geometry=0.0, smoothness=0.0, chart=0.0, drift=0.0),
    "der_pp": SpmaSettings(replay=512, anchor=0.5, logit_matching=0.2),
    "old_geometry": replace(SPMA_OG, smoothness=0.0, chart=0.0),
    "spma_og": SPMA_OG,
    "spma": SPMA,
    "spma_plus": SPMA_PLUS,
}
BASELINES = tuple(METHODS)
OWN_PRESET = METHODS["er"]
