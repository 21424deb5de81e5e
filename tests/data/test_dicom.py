import io
import sys
from functools import partial

import imagecodecs
import numpy as np
import pytest

from anyshift.core.errors import UserError
from anyshift.data import Decoding, UnreadableImage, decode, inspect, load_images
from tests.data.pictures import SMALL, everything, names, stack

pydicom = pytest.importorskip("pydicom")
uid = pydicom.uid

RAMP = np.arange(256).reshape(16, 16)
STORED = (RAMP * 8).astype(np.uint16)
CT = {"RescaleSlope": 0.5, "RescaleIntercept": -1000}  # -1000 to 20, in steps of 4


def elements(**values):
    dataset = pydicom.Dataset()
    dataset.update(values)
    return dataset


def dicom(values, photometric="MONOCHROME2", syntax=None, encode=None, bits=None, **others):
    dataset = elements(SOPClassUID=uid.SecondaryCaptureImageStorage, SOPInstanceUID="1.2.3")
    dataset.set_pixel_data(values, photometric, bits or 8 * values.itemsize)
    dataset.update(others)
    if encode:
        frames = values.view(f"u{values.itemsize}").reshape(-1, 16, 16)
        mask = 2**dataset.BitsStored - 1
        dataset.PixelData = pydicom.encaps.encapsulate([bytes(encode(f & mask)) for f in frames])
    if syntax == uid.RLELossless:
        dataset.compress(syntax)
    dataset.file_meta.TransferSyntaxUID = syntax or uid.ExplicitVRLittleEndian
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def lossless_jpeg(frame):
    return imagecodecs.jpeg8_encode(frame, lossless=True, bitspersample=12)


def error(data, expected, decoding=SMALL):
    return np.abs(decode(data, decoding) - np.atleast_3d(expected).astype(float)).max()


def test_without_a_window_deep_values_are_stretched_and_bytes_are_kept():
    assert error(dicom(STORED), RAMP) == 0
    assert error(dicom(STORED, WindowCenter=None, WindowWidth=None, RescaleSlope=None), RAMP) == 0
    assert error(dicom((RAMP // 2).astype(np.uint8)), RAMP // 2) == 0


@pytest.mark.parametrize("photometric", ["MONOCHROME2", "MONOCHROME1"])
def test_the_first_window_applies_after_the_rescale(photometric):
    data = dicom(STORED, photometric, WindowCenter=[-600, 40], WindowWidth=[401, 80], **CT)
    shown = (((RAMP * 4 - 1000 + 600.5) / 400 + 0.5) * 255).clip(0, 255)  # the standard's formula
    assert error(data, shown if photometric == "MONOCHROME2" else 255 - shown) <= 0.51


def test_a_window_wider_than_the_values_is_not_stretched():
    assert error(dicom(STORED, WindowCenter=2040.5, WindowWidth=4081), RAMP / 2) <= 0.51


def test_a_look_up_table_stands_in_for_the_window():
    table = elements(LUTDescriptor=[2048, 0, 12])
    table.add_new("LUTData", "US", list(range(4095, -1, -2)))
    assert error(dicom(STORED, VOILUTSequence=[table]), 255 - RAMP) <= 1


@pytest.mark.parametrize("stored", ["words", "bytes"])
def test_a_table_of_8_bits_may_have_more_than_256_entries(stored):
    table, entries = elements(LUTDescriptor=[2048, 0, 8]), np.arange(2048) // 8
    table.add_new("LUTData", "OW", entries.astype("<u2" if stored == "words" else "u1").tobytes())
    assert error(dicom(STORED, VOILUTSequence=[table]), RAMP) == 0


def test_a_window_or_table_that_blanks_the_picture_is_not_used():
    table = elements(LUTDescriptor=[4, 0, 16])
    table.add_new("LUTData", "US", [0, 9, 99, 65535])
    for display in (
        {"WindowCenter": 40, "WindowWidth": 80},
        {"WindowCenter": 32768, "WindowWidth": 65536},
        {"VOILUTSequence": [table]},
    ):
        assert error(dicom(STORED + 12_000, **display), RAMP) == 0


def test_fewer_than_8_bits_reach_white():
    assert error(dicom((RAMP // 4).astype(np.uint8), bits=6), RAMP // 4 * 255 / 63) <= 0.5


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEGLosslessSV1, partial(imagecodecs.jpeg8_encode, lossless=True)),
        (uid.JPEG2000Lossless, partial(imagecodecs.jpeg2k_encode, codecformat="j2k")),
    ],
)
def test_streams_may_have_colour_or_fewer_bits_than_are_allocated(syntax, encode):
    ramp, rgb = RAMP.astype(np.uint8), stack(1)[0]
    wide = dicom(ramp.astype(np.uint16), syntax=syntax, encode=lambda _: encode(ramp), bits=8)
    assert error(wide, RAMP) == 0
    data = dicom(ramp, "MONOCHROME2", syntax, lambda _: encode(rgb))
    with pytest.raises(UnreadableImage, match="another size than its header"):
        decode(data, SMALL)
    colour = {"SamplesPerPixel": 3, "PlanarConfiguration": 0, "PhotometricInterpretation": "RGB"}
    assert error(dicom(ramp, syntax=syntax, encode=lambda _: encode(rgb), **colour), rgb) == 0


@pytest.mark.filterwarnings("ignore:Expected explicit VR")
def test_a_body_may_lack_the_explicit_vr_that_its_syntax_promises():
    data = dicom(STORED, syntax=uid.JPEGLosslessSV1, encode=lossless_jpeg, bits=12)
    body = pydicom.filebase.DicomBytesIO()
    body.is_implicit_VR = body.is_little_endian = True
    pydicom.filewriter.write_dataset(body, pydicom.dcmread(io.BytesIO(data)))
    assert error(data[: data.index(b"\x08\0\x16\0")] + body.getvalue(), RAMP) == 0


@pytest.mark.parametrize(("syntax", "encode"), [(None, None), (uid.JPEGLosslessSV1, lossless_jpeg)])
def test_a_file_with_fewer_frames_than_it_declares_is_refused_once(tmp_path, syntax, encode):
    data = dicom(STORED, syntax=syntax, encode=encode, bits=12, NumberOfFrames=90_000)
    (tmp_path / "a.dcm").write_bytes(data)
    assert [skip.cause for skip in inspect(tmp_path).skipped] == ["truncated file; copy it again"]


def test_an_inverse_presentation_inverts_once():
    assert error(dicom(STORED, "MONOCHROME1", PresentationLUTShape="INVERSE"), 255 - RAMP) == 0


def test_a_fixed_range_is_in_rescaled_units_and_overrides_the_window():
    data = dicom(STORED, WindowCenter=40, WindowWidth=80, **CT)
    assert error(data, RAMP / 2, Decoding(size=16, deep_pixels=(-1000, 1040))) <= 0.5


def test_padding_does_not_set_the_range():
    values, expected = STORED.astype(np.int16), RAMP.copy()
    values[8], expected[8] = -2000, 0
    assert error(dicom(values, PixelPaddingValue=-2000), expected) == 0
    values[8, :4] = -1900
    assert (
        error(dicom(values, PixelPaddingValue=-2000, PixelPaddingRangeLimit=-1800), expected) == 0
    )


def test_colour():
    rgb = stack(1)[0]
    assert error(dicom(rgb, "RGB"), rgb) == 0
    ybr = pydicom.pixels.convert_color_space(rgb, "RGB", "YBR_FULL")
    assert error(dicom(ybr, "YBR_FULL"), rgb) <= 2
    palette = {}
    for colour, levels in {"Red": RAMP, "Green": 255 - RAMP, "Blue": 0 * RAMP}.items():
        palette[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        palette[f"{colour}PaletteColorLookupTableData"] = (levels * 257).astype("<u2").tobytes()
    data = dicom(RAMP.astype(np.uint8), "PALETTE COLOR", **palette)
    assert error(data, np.dstack([RAMP, 255 - RAMP, 0 * RAMP])) == 0


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.ImplicitVRLittleEndian, None),
        (uid.DeflatedExplicitVRLittleEndian, None),
        (uid.RLELossless, None),
        (uid.JPEGLosslessSV1, lossless_jpeg),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    ],
)
def test_transfer_syntaxes_keep_signed_values(syntax, encode):
    data = dicom(STORED.astype(np.int16) - 1000, syntax=syntax, encode=encode, bits=12)
    assert error(data, RAMP) == 0
    with pytest.raises(UnreadableImage):
        decode(data[:-60], SMALL)


def test_a_file_without_its_preamble_is_read():
    data = dicom(STORED, syntax=uid.ImplicitVRLittleEndian)
    assert error(data[132:], RAMP) == 0
    assert error(data[data.index(b"\x08\0\x16\0") :], RAMP) == 0


def test_unreadable_files_get_their_cause():
    with pytest.raises(
        UnreadableImage, match=r"cannot decode its compression \(MPEG2.* as a video"
    ):
        decode(dicom(STORED, syntax=uid.MPEG2MPML, encode=bytes), SMALL)
    with pytest.raises(UnreadableImage, match="holds no image"):
        decode(dicom(STORED, Rows=None), SMALL)
    with pytest.raises(UnreadableImage, match="16x16 is more than the limit"):
        decode(dicom(STORED), SMALL, max_pixels=255)


def test_files_are_found_by_content_in_class_folders_and_alone(tmp_path):
    for name in ("ill/IM0001", "ill/a.dicom", "well/1.2.840.7", "well/b.DCM", "DICOMDIR"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(dicom(STORED))
    images = load_images(tmp_path, SMALL, strict=True)
    assert (names(images), list(images.columns)) == (["ill", "ill", "well", "well"], [])
    assert (everything(load_images(tmp_path / "ill/IM0001", SMALL))[0, ..., 0] == RAMP).all()


@pytest.mark.parametrize(("syntax", "encode"), [(None, None), (uid.JPEGLosslessSV1, lossless_jpeg)])
def test_each_frame_is_an_image_with_its_own_window(tmp_path, syntax, encode):
    windows = [elements(WindowCenter=w / 2 + 0.5, WindowWidth=w + 1) for w in (2040, 4080, 2040)]
    own = [elements(FrameVOILUTSequence=[window]) for window in windows]
    frames = np.stack([STORED, STORED, STORED.T])
    data = dicom(
        frames, syntax=syntax, encode=encode, bits=12, PerFrameFunctionalGroupsSequence=own
    )
    (tmp_path / "scan").write_bytes(data)
    (tmp_path / "list.csv").write_text("path,label\nscan,a\nscan#frame=3,b\nscan#frame=4,b\n")
    images = load_images(tmp_path / "list.csv", SMALL)
    assert images.paths == tuple(f"{tmp_path / 'scan'}#frame={n}" for n in (1, 2, 3, 3))
    assert (names(images), len(set(images.columns["group"]))) == (["a", "a", "a", "b"], 1)
    assert np.abs(everything(images)[..., 0] - [RAMP, RAMP / 2, RAMP.T, RAMP.T]).max() <= 0.51
    assert "numbered from 1 to 3" in images.skipped[0].cause


def test_the_number_of_frames_has_a_limit(tmp_path):
    (tmp_path / "a.dcm").write_bytes(dicom(STORED, NumberOfFrames=2 * 10**9))
    assert "limit of 100,000" in inspect(tmp_path).skipped[0].cause


def test_without_the_extra_the_refusal_names_it(tmp_path, monkeypatch):
    (tmp_path / "ill").mkdir()
    (tmp_path / "ill/a.dcm").write_bytes(dicom(STORED))
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(UserError, match="needs the 'dicom' extra"):
        load_images(tmp_path, SMALL, role="train")
