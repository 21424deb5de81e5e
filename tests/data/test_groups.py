import shutil

import numpy as np
import pandas as pd
import pytest

from anyshift.core.errors import UserError
from anyshift.data import (
    ImageSet,
    Manifest,
    all_group_ids,
    fold_numbers,
    inspect,
    load_images,
    related_units,
    split_validation,
)
from anyshift.data.manifest import from_record, to_record
from anyshift.data.related_files import photo_names
from tests.data.pictures import SMALL, encoded, picture, stack, warnings, write

HASH, UUID = "0123456789abcdef" * 2, "0a1b2c3d-0a1b-4c3d-8a1b-0a1b2c3d4e5f"
PATIENTS = [f"p{row // 3}" for row in range(30)]


def group_ids(images):
    """Each image's first id, or 0 if it is in no group."""
    ids = all_group_ids(images)
    return ids[np.arange(len(ids)), (ids != 0).argmax(1)]


def table(root, **columns):
    """Thirty images of two classes, listed with the given columns."""
    names = [f"{row}.png" for row in range(30)]
    frame = pd.DataFrame({"path": names, "label": ["a"] * 15 + ["b"] * 15} | columns)
    frame.to_csv(write(root, *names) / "labels.csv", index=False)
    return root / "labels.csv"


def load(source):
    return load_images(source, SMALL)


def partition(numbers):
    return pd.factorize(np.asarray(numbers))[0].tolist()


def units(source):
    return partition(related_units(load(source)))


def clip(path, seed):
    av = pytest.importorskip("av")
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("ffv1", rate=1, width=16, height=16, pix_fmt="bgr0")
        for second in range(3):
            file.mux(stream.encode(av.VideoFrame.from_image(picture(1000 + 3 * seed + second))))
        file.mux(stream.encode())


@pytest.mark.parametrize(
    "name", ["patient_id", "PatientID", "Subject", "Lot No.", "lot #", "batch", "Serial Number"]
)
def test_a_column_of_patients_or_lots_keeps_them_on_one_side(tmp_path, caplog, name):
    images = load(table(tmp_path, **{name: PATIENTS}))
    assert partition(related_units(images)) == partition(PATIENTS)
    train, validation = split_validation(images, 0.2, seed=0)
    assert len(validation) == 6
    assert not set(group_ids(train)) & set(group_ids(validation))
    assert caplog.text.count(f"the column '{name}' (10 groups)") == 1
    assert not images.columns  # so that neither `groupdro` nor the scores take them for subgroups


@pytest.mark.parametrize("name", ["plot_id", "lesion", "batch_size", "patient_age"])
def test_other_columns_are_no_groups(tmp_path, name):
    assert units(table(tmp_path, **{name: PATIENTS})) == list(range(30))


def test_several_columns_are_joined_and_unknown_values_join_nothing(tmp_path):
    patients = ["07", "7", "8", "8.0", "P", "p"] + ["unknown", "N/A", ""] * 8
    lots = ["", "x", "x", "", "", "", "7"] + [""] * 23
    assert units(table(tmp_path, patient=patients, lot=lots)) == [0] * 4 + [1, 1, *range(2, 26)]


def test_every_kind_of_table_gives_the_same_groups_and_domains(tmp_path):
    file = table(tmp_path / "set", patient_id=PATIENTS, Site=["x", "y"] * 15)
    frame = pd.read_csv(file).assign(path=lambda rows: f"{file.parent}/" + rows.path)
    shards = frame.drop(columns="path").assign(image=[encoded(picture(n)) for n in range(30)])
    shards.to_parquet(tmp_path / "shard.parquet")
    archive = shutil.make_archive(tmp_path / "set", "zip", file.parent)
    expected = group_ids(load(file)).tolist()
    assert partition(expected) == partition(PATIENTS)
    for source in (file, file.parent, archive, frame, tmp_path / "shard.parquet"):
        images = load(source)
        assert group_ids(images).tolist() == expected
        assert images.columns["domain"].tolist() == ["x", "y"] * 15


@pytest.mark.parametrize("name", ["site", "subject"])
def test_the_only_other_column_is_still_the_label(tmp_path, name):
    file = table(tmp_path)
    file.write_text(file.read_text().replace("label", name))
    images = load(file)
    assert (images.classes, images.columns) == (("a", "b"), {})
    assert not group_ids(images).any()


def test_the_columns_can_be_chosen_and_the_guess_switched_off(tmp_path):
    file = table(tmp_path, lot=np.arange(30) % 5, who=PATIENTS, site="x", line="y")
    chosen = from_record(to_record(Manifest(file, group_column="who", domain_column="line")))
    assert units(chosen) == partition(PATIENTS)
    assert {key: v[0] for key, v in load(chosen).columns.items()} == {"group": "p0", "domain": "y"}
    plain = Manifest(file, group_column="none", domain_column="none")
    assert (units(plain), load(plain).columns) == (list(range(30)), {})
    with pytest.raises(UserError, match="has no column 'whom'"):
        load(Manifest(file, group_column="whom"))


def test_without_inferred_groups_the_split_is_that_of_a_plain_table(tmp_path):
    plain = split_validation(load(table(tmp_path)), 0.2, 0)[1].paths
    images = load(table(tmp_path, patient=PATIENTS))
    assert split_validation(images, 0.2, 0, infer_groups=False)[1].paths == plain
    assert split_validation(images, 0.2, 0)[1].paths != plain


@pytest.mark.parametrize("lots", [[1] * 30, [1, 2] * 15, [1] * 15 + [2] * 15])
def test_one_or_two_lots_still_leave_validation_and_folds(tmp_path, caplog, lots):
    images = load(table(tmp_path, lot=lots))
    assert np.bincount(split_validation(images, 0.2, 0)[1].labels).tolist() == [3, 3]
    assert "'lot', nearly all images" in warnings(caplog)
    folds = fold_numbers(images, 5)
    assert all(set(images.labels[folds != fold]) == {0, 1} for fold in folds)
    assert partition(related_units(images)) == partition(lots)


def test_a_group_that_is_too_large_does_not_undo_the_others(tmp_path, caplog):
    images = load(table(tmp_path, lot=["x"] * 15 + PATIENTS[15:]))
    runs = [str(row * 10 // 15) for row in range(15)]
    assert partition(related_units(images, 3)) == partition([*runs, *PATIENTS[15:]])
    assert "(lot x). Parts of them are held out" in warnings(caplog)


def test_runs_do_not_chain_smaller_groups_together(tmp_path):
    patients = [f"p{row % 15 % 5}-{row // 15}" for row in range(30)]
    images = load(table(tmp_path, lot=["x"] * 30, patient=patients))
    assert partition(related_units(images, 3)) == partition(patients)


def test_a_rare_class_from_one_patient_is_not_split_among_many_classes(tmp_path, caplog):
    images = load(table(tmp_path, patient=PATIENTS, label=[*"a" * 15, *"b" * 12, *"ccc"]))
    assert 2 not in split_validation(images, 0.2, 0)[1].labels
    assert "no validation image: c" in warnings(caplog)


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("a/p1 a/p2 b/p2 b/p3 b/p4", [0, 1, 1, 2, 3]),
        ("a/patient1 a/patient2 b/patient1 b/patient2", [0, 1, 0, 1]),
        ("a/p1/scan1 a/p1/scan2 a/p2/scan1 b/p3/scan1", [0, 0, 1, 2]),
        ("a/images/p1 a/images/p2 b/images/p3", [0, 1, 2]),
        ("a/ann a/bo a/cy a/di a/ed a/flo b/gus", [0, 1, 2, 3, 4, 5, 6]),
        ("a/2024 b/2024", None),
        ("a/cam1 a/cam2 b/cam1 b/cam2", None),
        ("a/dent a/scratch b/clean", None),
        ("a/bend a/crack a/dent a/hole a/rust a/scratch b", None),
    ],
)
def test_a_folder_under_a_class_is_a_group_if_it_may_be_a_patient(tmp_path, folders, expected):
    names = [f"{folder}/{number}.png" for folder in folders.split() for number in range(2)]
    images = load(write(tmp_path, *names))
    assert images.classes == ("a", "b")
    expected = np.repeat(expected, 2).tolist() if expected else list(range(len(names)))
    assert partition(related_units(images)) == expected


@pytest.mark.parametrize(
    "names",
    [
        f"cat_jpg.rf.{HASH}.jpg cat_jpg.rf.{HASH[::-1]}.jpg cat.jpg",
        f"train/7_png.rf.{HASH}.jpg valid/7_png.rf.{HASH[::-1]}.jpg",
        f"a/7.jpg a/output/a_original_7.jpg_{UUID}.jpg output/a/a_original_7.jpg_{UUID}.jpg",
        "aug_7_4821.png aug_7_93.png",
        "_7_4821.png _7_93.png",
        "rose.jpg rose_0_4821.jpeg",
        "rose_aug1.jpg rose_aug2.png Rose_flip.jpg rose_rot90_hflip.jpg",
        "img_01_aug_1.jpg img_01_rot_45.jpg",
        "rose.jpg rose_blur.jpg rose_flip_noise2.jpg aug_2_rose.jpg",
        "train/a/1.jpg train_aug/a/1_flip.jpg",
        "IMG_0001.HEIC IMG_0001.MOV",
    ],
)
def test_the_copies_of_a_photo_are_known_by_their_names(names):
    *photos, other, elsewhere = photo_names(
        [f"/data/{name}" for name in (*names.split(), "IMG_0002.jpg", "b/" + names.split()[0])]
    )
    assert len(set(photos)) == 1
    assert photos[0] not in ("", other, elsewhere)


@pytest.mark.parametrize(
    "names",
    [
        "img.jpg img_001.jpg img_002.jpg IMG_0002.JPG 1.jpg 1.png",
        "IMG_20240101_1200.jpg IMG_20240101_1201.jpg cell_259_1.jpg cell_259_2.jpg",
        "black_rot_1.jpg black_rot_90.jpg car_mirror_1.jpg car_mirror_2.jpg",
        "2024_aug_15.jpg 2024_aug_16.jpg daughter_1_1.jpg daughter_1_2.jpg",
        "1.jpg aug_1.jpg cam_0_1.jpg cam_0_2.jpg 25_0_1_2017.jpg.chip.jpg",
        "a/1.mp4 b/1.mp4 c/1.jpg",
    ],
)
def test_ordinary_names_are_no_copies(names):
    assert not any(photo_names([f"/data/{name}" for name in names.split()]))


def test_ids_depend_on_neither_the_mount_nor_the_listing_nor_the_other_images(tmp_path):
    names = "a/1.png", "a/2.png", "a/2_flip.png", "a/3.png", "b/p1/1.png", "b/p2/1.png"
    root = write(tmp_path / "here", *names)
    clip(root / "a/1.mkv", 0)
    clip(root / "b/1.mkv", 1)
    images = load(root)
    paths = [path.removeprefix(f"{root}/") for path in images.paths]
    ids = dict(zip(paths, group_ids(images).tolist(), strict=True))
    assert ids["a/1.png"] == ids["a/1.mkv#t=0"] == ids["a/1.mkv#t=2"]
    assert (ids["a/2.png"], ids["a/3.png"]) == (ids["a/2_flip.png"], 0)
    assert len(set(ids.values())) == 6
    assert len(set(related_units(images))) == 6
    assert group_ids(load(shutil.make_archive(root, "zip", root))).tolist() == [*ids.values()]
    moved = root.rename(tmp_path / "there")
    for path, expected in ids.items():
        (sheet := tmp_path / "sheet.csv").write_text(f"path,label\n{moved}/{path},{path[0]}\n")
        assert group_ids(load(sheet)).tolist() == [expected]


def test_an_image_has_an_id_for_each_of_its_groups(tmp_path):
    both = all_group_ids(load(table(tmp_path, lot=np.arange(30) % 4, PatientID=PATIENTS)))
    patients = group_ids(load(table(tmp_path, patient=PATIENTS)))
    assert (both != 0).sum(1).tolist() == [2] * 30
    assert (both == patients[:, None]).any(1).all()


def test_inspect_counts_inferred_groups_and_finds_their_leaks(tmp_path):
    found = inspect(table(tmp_path, patient=PATIENTS, split=["train"] * 29 + ["test"], batch=1))
    assert (found.groups, found.grouped_by) == (10, ["the column 'patient'"])
    assert found.leaked_groups == ["patient p9"]


def test_folds_are_even_when_groups_are_large_and_span_classes():
    groups = np.repeat(np.arange(40), [20, 2, 2, 2, 2] * 4 + [4] * 20)
    labels = np.zeros(len(groups), int)
    labels[np.unique(groups, return_index=True)[1][::5]] = 1
    images = ImageSet.from_arrays(stack(len(groups)), labels, columns={"group": groups})
    folds = fold_numbers(images, 4)
    assert len(set(zip(groups, folds, strict=True))) == 40
    assert np.bincount(folds[labels == 1]).tolist() == [2] * 4
    assert np.ptp(np.bincount(folds)) <= 4


def test_without_groups_each_class_is_dealt_to_the_folds_in_turn():
    images = ImageSet.from_arrays(stack(7), [0, 1, 0, 1, 0, 1, 0])
    assert fold_numbers(images, 3).tolist() == [0, 1, 1, 2, 2, 0, 0]
