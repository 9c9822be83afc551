"""Every method, as a class whose settings are its keyword arguments. docs/methods.md compares them.

Each file is written against the public `Method`, so a copy of it is a start for your own.
"""

from spma_jax.method import Method
from spma_jax.methods._shared.closed_form import ClosedForm
from spma_jax.methods.adc import Adc
from spma_jax.methods.der_pp import DerPlusPlus
from spma_jax.methods.dpcr import Dpcr
from spma_jax.methods.efc import Efc
from spma_jax.methods.ewc import Ewc
from spma_jax.methods.fecam import Fecam
from spma_jax.methods.fetril import Fetril
from spma_jax.methods.gatf import AdaGauss, Gatf, GatfReleased
from spma_jax.methods.gatf_lora import GatfLora
from spma_jax.methods.gatf_plus import GatfPlus
from spma_jax.methods.icarl import Icarl
from spma_jax.methods.incremental_spma_og import IncrementalSpmaOg
from spma_jax.methods.joint import Joint
from spma_jax.methods.lda import Lda
from spma_jax.methods.ldc import Ldc
from spma_jax.methods.lwf import Lwf
from spma_jax.methods.ncm import Ncm
from spma_jax.methods.pass_ import Pass
from spma_jax.methods.random_ridge import RandomRidge
from spma_jax.methods.replay import Replay
from spma_jax.methods.ridge import Ranpac, Ridge
from spma_jax.methods.sdc import Sdc
from spma_jax.methods.shift_baselines import (
    AnchorCe,
    Er,
    ErKd,
    L2Sp,
    LpFt,
    PlainFt,
    ShiftDerPlusPlus,
    WiseFt,
)
from spma_jax.methods.slca import Slca
from spma_jax.methods.spma import OldGeometry, Spma, SpmaOg, SpmaPlus
from spma_jax.methods.wa import Wa

# The names that configs give them, for each protocol.
BY_NAME: dict[str, dict[str, type[Method]]] = {
    "incremental": {
        "gatf": Gatf,
        "gatf_released": GatfReleased,
        "gatf_plus": GatfPlus,
        "adagauss": AdaGauss,
        "finetune": Method,
        "joint": Joint,
        "ewc": Ewc,
        "lwf": Lwf,
        "sdc": Sdc,
        "pass": Pass,
        "fetril": Fetril,
        "fecam": Fecam,
        "efc": Efc,
        "adc": Adc,
        "ldc": Ldc,
        "dpcr": Dpcr,
        "replay": Replay,
        "icarl": Icarl,
        "wa": Wa,
        "der_pp": DerPlusPlus,
        "spma_og": IncrementalSpmaOg,
        "ncm": Ncm,
        "lda": Lda,
        "ridge": Ridge,
        "ranpac": Ranpac,
        "random_ridge": RandomRidge,
        "slca": Slca,
        "gatf_lora": GatfLora,
    },
    "shift": {
        "plain_ft": PlainFt,
        "l2_sp": L2Sp,
        "wise_ft": WiseFt,
        "lp_ft": LpFt,
        "anchor_ce": AnchorCe,
        "er": Er,
        "er_kd": ErKd,
        "der_pp": ShiftDerPlusPlus,
        "old_geometry": OldGeometry,
        "spma_og": SpmaOg,
        "spma": Spma,
        "spma_plus": SpmaPlus,
    },
}
# These need a pretrained backbone or feature rows.
FOR_PRETRAINED = ("ncm", "lda", "ridge", "ranpac", "random_ridge", "slca", "gatf_lora")

__all__ = ["ClosedForm"]
__all__ += sorted(kind.__name__ for each in BY_NAME.values() for kind in each.values())
