"""PNG, JPEG, BMP and GIF, through Pillow."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, PngImagePlugin

from fedcrc.data.formats.colours import plain_colours, through_palette, upright
from fedcrc.data.formats.stored import Stored, outline_note
from fedcrc.data.geometry import Volume
from fedcrc.errors import FedcrcError


def read(path: Path, ending: str) -> Stored:
    try:
        picture = Image.open(path, formats=("PNG", "JPEG", "BMP", "GIF"))
    except Image.DecompressionBombError as error:
        raise FedcrcError(f"{path} is above the limit for pictures. {error} Crop it.") from None
    with picture:
        jpeg = picture.format in ("JPEG", "MPO")  # by content: renamed JPEGs are common
        if not jpeg and getattr(picture, "is_animated", False):
            raise FedcrcError(f"{path} holds several frames. Save a volume as a TIFF stack.")
        array = upright(_pixels(picture, path), picture.getexif().get(ExifTags.Base.Orientation))
        indices = array if picture.mode == "P" else None
        if indices is not None:
            array = through_palette(indices, _palette(picture), path)
        elif array.ndim == 3:
            array = plain_colours(array, path)
        note = str(picture.info.get("Comment", ""))
        if picture.format == "BMP":
            note = path.read_bytes()[-64:].decode("latin-1")
    bmp = ending.lower() == ".bmp"
    return Stored(
        path,
        Volume(array),
        _write_bmp if bmp else _write_png,
        ending if ending.lower() in (".png", ".bmp") else ".png",
        axes=2,
        kind="jpeg" if jpeg else "picture",
        colour=array.ndim == 3,
        indices=indices,
        note=note,
    )


def _pixels(picture: Any, path: Path) -> NDArray[Any]:
    if picture.format == "PNG" and picture.mode != "P":
        deep = picture.mode in ("RGB", "RGBA", "LA") and ";16" in picture.tile[0].args
        if deep or "transparency" in picture.info:
            from imagecodecs import png_decode  # Pillow drops the low byte, and a clear colour

            return np.asarray(png_decode(path.read_bytes()))
    if picture.mode == "L" and "transparency" in picture.info:  # a GIF with a palette of greys
        return np.asarray(picture.convert("LA"))
    array = np.asarray(picture.convert("RGB") if picture.mode == "CMYK" else picture)
    return array.view(np.uint8) != 0 if picture.mode == "1" else array  # Pillow's True is 255


def _palette(picture: Any) -> NDArray[np.uint8]:
    picture.apply_transparency()
    colours = np.array(picture.getpalette("RGBA"), np.uint8).reshape(-1, 4)
    return np.pad(colours, ((0, 256 - len(colours)), (0, 0)))


def _write_png(mask: NDArray[np.uint8], path: Path) -> None:
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", outline_note(mask))
    Image.fromarray(mask * np.uint8(255)).save(path, "png", compress_level=1, pnginfo=text)


def _write_bmp(mask: NDArray[np.uint8], path: Path) -> None:
    with path.open("wb") as file:
        Image.fromarray(mask * np.uint8(255)).save(file, "bmp")
        file.write(outline_note(mask).encode())  # BMP has no field for text; readers stop before it
