"""Chooses the number format of the convolutions."""

from typing import Any

import jax


def fastest_safe_precision(device: Any = None) -> str:
    """bfloat16 where the hardware multiplies it natively. Elsewhere it is slower than float32."""
    device = device or jax.local_devices()[0]
    capability = str(getattr(device, "compute_capability", "0")).split(".")[0]
    is_ampere_or_later = capability.isdigit() and int(capability) >= 8
    return "bfloat16" if device.platform == "tpu" or is_ampere_or_later else "float32"
