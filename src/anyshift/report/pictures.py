"""Pictures that live inside the page."""

import base64
import io

import numpy as np
from PIL import Image

LARGEST = 256  # pixels; the page shows no picture larger


def data_url(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def picture_url(image: Image.Image) -> str:
    file = io.BytesIO()
    image.convert("RGB").save(file, "JPEG", quality=90, subsampling=0)
    return data_url(file.getvalue(), "image/jpeg")


def thumbnail(pixels: np.ndarray, side: int = LARGEST) -> Image.Image:
    image = Image.fromarray(pixels)
    image.thumbnail((side, side))
    return image
