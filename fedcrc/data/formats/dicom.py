"""A DICOM series as an image, or a structure set or segmentation on its grid."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedcrc.data.dicom import decoding
from fedcrc.data.dicom.export import series_at
from fedcrc.data.dicom.headers import Drawn, header
from fedcrc.data.dicom.series import Series
from fedcrc.data.formats.stored import Stored
from fedcrc.data.geometry import Volume
from fedcrc.errors import FedcrcError, gathering


def read(path: Path, series: Sequence[Series], grid: Volume | None) -> Stored:
    """An object is put on the first of its case's `series`, or else on `grid`."""
    if own := next((one for one in series if one.path == path), None):
        return _image(own)
    if path.is_dir() or not isinstance(found := header(path), Drawn):
        with gathering():
            return _image(series_at(path))
    if series:
        grid = series[0].grid
    if grid is None or grid.affine is None:
        raise FedcrcError(
            f"{path} needs the series that it was drawn on. Give that folder in the manifest's "
            "image column, or use data=dicom."
        )
    from fedcrc.data.dicom.objects import Segmentation, StructureSet  # numba is slow to import

    kind = StructureSet if found.kind == "rtstruct" else Segmentation
    named = kind(found, grid, series[0] if series else None)
    return Stored(path, grid, None, "", 3, named=named, ours=found.is_ours)


def _image(series: Series) -> Stored:
    """In the units of its rescale, such as Hounsfield's. ITK has decoders that pydicom lacks."""
    import SimpleITK as sitk

    with decoding(series.path):
        image = sitk.ReadImage(
            [str(path) for path in series.files], sitk.sitkFloat32, "GDCMImageIO"
        )
        array = sitk.GetArrayFromImage(image).T.reshape(series.shape)
    return Stored(series.path, replace(series.grid, array=array), None, "", 3)
