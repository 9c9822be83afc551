"""The registry of incremental methods. docs/methods.md has their sources.

Each is a subclass of `Method`, or the settings of a method that builds its own `Strategy`.
"""

from pkgutil import resolve_name

from spma_jax.incremental.strategy import IncrementalMethodSettings
from spma_jax.method import Method


def _from(file_and_name: str) -> object:
    return resolve_name(f"{__name__}.{file_and_name}")


METHODS = {
    "gatf": _from("gatf:GATF"),
    "gatf_released": _from("gatf:GATF_RELEASED"),
    "gatf_plus": _from("gatf_plus:GATF_PLUS"),
    "adagauss": _from("adagauss:ADAGAUSS"),
    "finetune": Method,
    "joint": _from("joint:Joint"),
    "ewc": _from("ewc:Ewc"),
    "lwf": _from("lwf:Lwf"),
    "sdc": _from("sdc:Sdc"),
    "pass": _from("pass_:Pass"),
    "fetril": _from("fetril:Fetril"),
    "fecam": _from("fecam:Fecam"),
    "efc": _from("efc:Efc"),
    "adc": _from("adc:Adc"),
    "ldc": _from("ldc:Ldc"),
    "dpcr": _from("dpcr:Dpcr"),
}
# These store `memory.size` training examples.
REHEARSAL = {
    "replay": _from("rehearsal:Replay"),
    "icarl": _from("icarl:Icarl"),
    "wa": _from("wa:Wa"),
    "der_pp": _from("der_pp:DerPlusPlus"),
    "spma_og": _from("spma_og:SpmaOg"),
}
METHODS |= REHEARSAL
# These need a pretrained backbone or feature rows, and so are no part of `:baselines`.
FOR_PRETRAINED = {
    "ncm": _from("ncm:Ncm"),
    "lda": _from("lda:Lda"),
    "ridge": _from("ridge:Ridge"),
    "ranpac": _from("ranpac:Ranpac"),
    "slca": _from("slca:Slca"),
    "gatf_lora": _from("gatf_lora:GatfLora"),
}
BASELINES = tuple(METHODS)
METHODS |= FOR_PRETRAINED
OWN_PRESET = IncrementalMethodSettings()
