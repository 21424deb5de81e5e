"""Turning HDR and wide-gamut video into the sRGB colours of a photo of the same scene.

As in ITU-R BT.2408, paper white is 203 cd/m², and it becomes nearly the photo's white.
"""

from functools import cache

import numpy as np

PQ, HLG = 16, 18  # transfer functions, as ITU-T H.273 numbers them
BT709, BT2020, DISPLAY_P3 = 1, 9, 12  # and colour primaries

_PAPER_WHITE, _HLG_PEAK, _PQ_PEAK = 203, 1000, 10_000  # cd/m²
_KNEE = 0.75  # of paper white; brighter light is compressed into the range that remains
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_BT709 = {
    BT709: [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
    BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    DISPLAY_P3: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]],
}


def to_srgb(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Convert uint16 RGB (H, W, 3) to uint8. Primaries that are not stated count as BT.2020."""
    light = _linear_light(transfer)[signal]
    if transfer == HLG:  # its signal is the scene's light, which a display shows with more contrast
        light *= (light @ _LUMINANCE)[..., None] ** 0.2 * (_HLG_PEAK / _PAPER_WHITE)
    matrix = np.array(_TO_BT709.get(primaries, _TO_BT709[BT2020]), np.float32)
    light = (light @ matrix.T).clip(min=0)
    if transfer in (PQ, HLG):  # all channels are scaled alike, which keeps the hue
        excess = (light.max(2, keepdims=True) - _KNEE).clip(min=0)
        light *= (_KNEE + (1 - _KNEE) * excess / (excess + 1 - _KNEE)) / (_KNEE + excess)
    srgb = np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)
    return (255 * srgb).clip(0, 255).round().astype(np.uint8)


@cache
def _linear_light(transfer: int) -> np.ndarray:
    """Return the light of each 16-bit code, by the formulas of ITU-R BT.2100 or of sRGB."""
    code = np.linspace(0, 1, 2**16)
    if transfer == PQ:
        root = code ** (1 / 78.84375)
        ratio = (root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)
        light = ratio ** (1 / 0.1593017578125) * _PQ_PEAK / _PAPER_WHITE
    elif transfer == HLG:
        bright = (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(code > 0.5, bright, code**2 / 3)
    else:
        light = np.where(code > 0.04045, ((code + 0.055) / 1.055) ** 2.4, code / 12.92)
    return light.astype(np.float32)
