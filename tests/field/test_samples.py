import csv
import shutil

import av
import numpy as np
import pytest
from PIL import Image
from scipy import stats

import anyshift
from anyshift.data import ImageSet, load_images, write_csv
from anyshift.evaluation.metrics import exact_interval, share_interval
from anyshift.field.samples import write_sample
from anyshift.model.rows import Learnt
from anyshift.testing import stripes
from tests.sites import fill, read_rows
from tests.tiny import QUICK

CLASSES = ("across", "down", "grid")


@pytest.fixture(scope="module")
def model(stripes_run):
    return anyshift.load(stripes_run)


@pytest.fixture(scope="module")
def field(tmp_path_factory):
    """A folder of 30 new images, with no classes."""
    folder = tmp_path_factory.mktemp("field")
    for index, pixels in enumerate(stripes(30, seed=1).pixels(slice(None))):
        Image.fromarray(pixels).save(folder / f"é {index:02d}.png")
    return folder


@pytest.fixture
def rows(model, field, tmp_path):
    """A sample of 20, labelled so that the model is wrong on every fifth."""
    anyshift.estimate(model, field, sample=tmp_path / "blank.csv", sample_size=20)
    answers = {p.path: CLASSES.index(p.label) for p in anyshift.predict(model, field)}
    paths = [row[0] for row in read(tmp_path / "blank.csv")[1:]]
    return [[path, CLASSES[(answers[path] + (i % 5 == 0)) % 3]] for i, path in enumerate(paths)]


@pytest.fixture
def score(model, field, tmp_path):
    def run(rows, encoding="utf-8", delimiter=",", images=field):
        save(tmp_path / "labels.csv", rows, encoding, delimiter)
        return anyshift.estimate(model, images, labels=tmp_path / "labels.csv")

    return run


def read(path):
    return list(csv.reader(path.read_text("utf-8").splitlines()))


def save(path, rows, encoding="utf-8", delimiter=","):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([["path", "label"], *rows])


def blank(rows, which):
    return [[path, "" if i in which else label] for i, (path, label) in enumerate(rows)]


@pytest.mark.parametrize("count", [1, 5, 20, 50])
def test_the_interval_covers_every_true_accuracy_nine_times_in_ten(count):
    right, truth = np.arange(count + 1), np.linspace(0, 1, 201)[:, None]
    low, high = np.array([exact_interval(k, count - k) for k in right]).T
    covered = (low <= truth) & (truth <= high)
    endless = stats.binom.pmf(right, count, truth)
    of_200 = stats.hypergeom.pmf(right, 200, np.arange(201)[:, None], count)
    assert min((chances * covered).sum(1).min() for chances in (endless, of_200)) >= 0.9


def test_the_interval_is_clopper_and_pearsons():
    assert exact_interval(41, 9) == pytest.approx(stats.binomtest(41, 50).proportion_ci(0.9))


def test_every_image_is_as_likely_to_be_sampled_and_to_come_first(field, tmp_path):
    paths = [str(path) for path in sorted(field.iterdir())[:6]]
    images = ImageSet.from_arrays(np.zeros((6, 2, 2, 3), np.uint8), paths=paths)
    drawn = []
    for seed in range(120):
        write_sample(tmp_path / "s.csv", images, 2, seed, Learnt())
        drawn.append([paths.index(row[0]) for row in read(tmp_path / "s.csv")[1:]])
    assert all(first != second for first, second in drawn)
    for column in np.transpose(drawn):
        assert stats.chisquare(np.bincount(column, minlength=6)).pvalue > 0.01


def test_a_sample_holds_no_label_and_never_replaces_a_file(model, field, tmp_path):
    file = tmp_path / "sample.csv"
    anyshift.estimate(model, field, sample=file)
    header, *listed = read(file)
    assert header == ["path", "label", "sampling", "draw_order", "anyshift_id"]
    assert [row[2:4] for row in listed] == [["random", str(number)] for number in range(1, 31)]
    assert sorted(row[:2] for row in listed) == sorted([str(path), ""] for path in field.iterdir())
    with pytest.raises(anyshift.UserError, match="may hold work"):
        anyshift.estimate(model, field, sample=file)


@pytest.mark.parametrize(
    ("encoding", "delimiter"),
    [("utf-8", ","), ("utf-8-sig", ";"), ("cp1252", ";"), ("utf-16", "\t")],
)
def test_labels_give_the_exact_interval_however_they_were_saved(rows, score, encoding, delimiter):
    typed = [[path, f" {label.title()} "] for path, label in rows] + [["", ""]]
    result = score(typed, encoding, delimiter)
    assert (result.accuracy, result.labelled, result.caveat) == (0.8, 20, None)
    assert (result.low, result.high) == exact_interval(16, 4)


def test_stopping_early_is_free_and_passing_over_rows_widens_the_interval(rows, score, caplog):
    early = score(blank(rows, range(10, 20)))
    assert (early.labelled, early.low, early.high) == (10, *exact_interval(8, 2))
    assert not caplog.text
    picky = score(blank(rows, {5, 10, 15}))
    assert (picky.low, picky.high) == (exact_interval(16, 4)[0], exact_interval(19, 1)[1])
    assert "3 rows were skipped or left blank" in caplog.text


def test_a_sorted_sample_that_is_partly_labelled_is_called_out(rows, score, caplog):
    for key in (lambda row: row[0], lambda row: row[1]):
        result = score(blank(sorted(rows, key=key), range(10, 20)))
        right = round(10 * result.accuracy)
        assert result.low == exact_interval(right, 20 - right)[0]
    assert "no random sample" in caplog.text


@pytest.mark.parametrize("key", ["path", "label", "draw_order", "note"])
@pytest.mark.parametrize("reverse", [False, True])
def test_no_sorting_changes_the_result(model, field, rows, tmp_path, key, reverse):
    drawn = read_rows(tmp_path / "blank.csv")
    for i, (row, (_, label)) in enumerate(zip(drawn, blank(rows, {0, 5, 17, 18, 19}), strict=True)):
        row |= {"label": label, "skipped": "yes" * (i == 17), "note": str(not label)}
    drawn.sort(key=lambda row: (not row[key], row[key]), reverse=reverse)
    write_csv(file := tmp_path / "labels.csv", list(drawn[0]), (list(x.values()) for x in drawn))
    result = anyshift.estimate(model, field, labels=file)
    assert (result.low, result.high) == (exact_interval(13, 5)[0], exact_interval(16, 2)[1])


def test_a_sample_from_which_rows_were_deleted_is_refused(model, field, rows, tmp_path):
    header, *drawn = read(fill(tmp_path / "blank.csv", dict(rows).get))
    write_csv(file := tmp_path / "labels.csv", header, drawn[:15])
    assert anyshift.estimate(model, field, labels=file).labelled == 15
    write_csv(file, header, drawn[:5] + drawn[7:])
    with pytest.raises(anyshift.UserError, match="2 rows of the random draw are missing"):
        anyshift.estimate(model, field, labels=file)


def test_groups_count_by_kishs_effective_size():
    groups, everything = np.repeat([7, 3, 5], [4, 1, 1]), np.ones(6, bool)
    assert share_interval(groups == 7, everything, groups) == pytest.approx(
        exact_interval(2 * 4 / 6, 2 * 2 / 6)  # 6² / (4² + 1 + 1) = 2
    )
    assert share_interval(groups == 3, groups != 7, groups) == exact_interval(1, 1)


def test_patients_in_the_label_file_count_once_each(model, field, rows, command, tmp_path):
    cells = [[*row, f"p{i // 5}"] for i, row in enumerate(rows)]
    write_csv(file := tmp_path / "labels.csv", ["path", "label", "patient_id"], cells)
    result = anyshift.estimate(model, field, labels=file)
    assert (result.low, result.high) == pytest.approx(exact_interval(3.2, 0.8))
    with pytest.raises(anyshift.UserError, match="20, which count as 4 as they are related"):
        anyshift.calibrate(model, field, labels=file, max_error=0.2, out=tmp_path / "safe")
    recalls = anyshift.evaluate(model, file).targets[0].by_class.recall
    assert recalls == result.by_class.recall
    apart = anyshift.estimate(model, field, labels=anyshift.Manifest(file, group_column="none"))
    assert (apart.low, apart.high) == exact_interval(16, 4)


def test_other_images_of_a_learnt_patient_enter_no_interval(model, field, rows, tmp_path):
    header, cells = ["path", "label", "patient"], [[*x, f"p{i % 10}"] for i, x in enumerate(rows)]
    write_csv(tmp_path / "learnt.csv", header, cells[:4])
    write_csv(file := tmp_path / "labels.csv", header, cells[10:])
    anyshift.update(model, field, labels=tmp_path / "learnt.csv", out=tmp_path / "run")
    assert anyshift.estimate(tmp_path / "run", file, labels=file).labelled == 6
    anyshift.estimate(tmp_path / "run", file, sample=tmp_path / "new.csv")
    assert {x[0] for x in read(tmp_path / "new.csv")[1:]} == {x[0] for x in cells[14:]}


def test_other_frames_of_a_learnt_clip_enter_no_sample(model, tmp_path):
    frames = stripes(12, seed=5).pixels(slice(None))
    (field := tmp_path / "clips").mkdir()
    for name, part in {"a": frames[:6], "b": frames[6:]}.items():
        with av.open(field / f"{name}.mkv", "w") as clip:
            stream = clip.add_stream("ffv1", rate=1, width=32, height=32, pix_fmt="bgr0")
            for frame in (*map(av.VideoFrame.from_ndarray, part), None):
                clip.mux(stream.encode(frame))
    anyshift.label(model, field / "a.mkv", labels=tmp_path / "l.csv", count=2, page=False)
    labels = fill(tmp_path / "l.csv", lambda _: "down")
    anyshift.update(model, field, labels=labels, out=tmp_path / "run")
    updated = anyshift.load(tmp_path / "run")
    assert updated.learnt.relates_to(load_images(field / "a.mkv", model.decoding)).all()
    options = {"labels": tmp_path / "s.csv", "page": False, "random": True}
    with pytest.raises(anyshift.UserError, match="or from images of the same groups"):
        anyshift.label(updated, field / "a.mkv", **options)
    assert len(anyshift.label(updated, field, **options)) == 6


@pytest.mark.parametrize("zipped", [False, True])
def test_repeated_files_are_drawn_as_often_as_they_occur(model, field, tmp_path, zipped):
    images, file = shutil.copytree(field, tmp_path / "field"), tmp_path / "s.csv"
    for index in range(30):  # a camera that froze
        shutil.copy(images / "é 00.png", images / f"frozen {index}.png")
    images = shutil.make_archive(images, "zip", images) if zipped else images
    for _ in range(3):
        anyshift.label(model, images, labels=file, count=20, page=False, random=True)
    assert [row["draw_order"] for row in read_rows(file)] == [str(i + 1) for i in range(60)]
    frozen = np.array(Image.open(field / "é 00.png"))

    def answer(path):
        right = model.predict(path)[0].label
        return CLASSES[CLASSES.index(right) - np.array_equal(Image.open(path), frozen)]

    result = anyshift.estimate(model, images, labels=fill(file, answer))
    assert (result.labelled, result.accuracy) == (60, 29 / 60)
    assert result.high - result.low > 0.5

    write_csv(file, ["path", "label"], ([str(x), answer(x)] for x in field.iterdir()))
    with pytest.raises(anyshift.UserError, match="31 of the 60 images are copies of each other"):
        anyshift.estimate(model, images, labels=file)


def test_a_repeated_row_counts_once_and_a_typo_is_named(rows, score, caplog):
    rows[1][1] = "gird"
    assert score(rows + rows[:5]).labelled == 20
    assert "'gird'" in caplog.text
    assert "Did you mean 'grid'?" in caplog.text


def test_a_class_that_the_model_lacks_is_an_error_overall(
    rows, score, command, stripes_run, field, tmp_path
):
    for row in rows[1:5]:
        row[1] = "dots"
    result = score(rows)
    assert (result.accuracy, result.known_class_accuracy, result.unknown_labelled) == (0.6, 0.75, 4)
    assert (result.low, result.high) == exact_interval(12, 8)
    printed = command("estimate", stripes_run, field, "--labels", tmp_path / "labels.csv")[1]
    assert printed.startswith("Accuracy: about 60%")
    assert "anyshift label" in printed


def test_chosen_and_learnt_labels_enter_no_interval(
    model, rows, field, tmp_path, stripes_folder, caplog
):
    file = tmp_path / "labels.csv"
    save(file, rows[:10])
    chosen = anyshift.label(model, field, labels=file, count=5, page=False)
    file.write_text(file.read_text("utf-8").replace(",,chosen", ",down,chosen"), "utf-8")
    assert not set(chosen) & {path for path, _ in rows[:10]}
    assert anyshift.estimate(model, field, labels=file).labelled == 10

    save(tmp_path / "four.csv", rows[:4])
    updated = anyshift.update(model, field, labels=tmp_path / "four.csv", out=tmp_path / "run")
    assert anyshift.estimate(updated, field, labels=file).labelled == 6
    anyshift.estimate(updated, field, sample=tmp_path / "new.csv")
    assert len(read(tmp_path / "new.csv")[1:]) == 26

    save(file, [[path, path.parent.name] for path in stripes_folder.glob("*/*")])
    mixed = anyshift.estimate(model, stripes_folder, stripes(60, seed=2), labels=file)
    assert mixed.labelled == model.info["data"]["validation_images"]
    anyshift.estimate(model, stripes_folder, labels=file)
    assert "says nothing about any others" in caplog.text
    with pytest.raises(anyshift.UserError, match="only 4 labels that the model has learnt from"):
        anyshift.estimate(updated, field, labels=tmp_path / "four.csv")


def test_unusable_labels_are_refused(rows, score, stripes_folder):
    for given, images, cause in [
        (blank(rows, range(20)), {}, "no row has a label"),
        ([[rows[0][0], "across;down"]], {}, "line 2: several labels"),
        ([[rows[0][0], name] for name in CLASSES], {}, "labelled both 'across' and 'down'"),
        (rows, {"images": stripes_folder}, "20 of its images are not among those given"),
        ([["gone.png", "down"]], {}, "none of the images"),
    ]:
        with pytest.raises(anyshift.UserError, match=f"labels.csv[:,] .*{cause}"):
            score(given, **images)


def test_images_in_an_archive_are_copied_out_and_found_again(model, field, tmp_path):
    archive, file = shutil.make_archive(tmp_path / "field", "zip", field), tmp_path / "s.csv"
    anyshift.estimate(model, archive, sample=file, sample_size=6)
    copies = anyshift.predict(model, tmp_path / "s-images")
    assert sorted(row[0] for row in read(file)[1:]) == sorted(p.path for p in copies)
    save(file, [[p.path, p.label] for p in copies])
    result = anyshift.estimate(model, archive, labels=file)
    assert (result.accuracy, result.labelled) == (1, 6)


def test_a_partly_labelled_sample_is_a_second_source(rows, stripes_folder, tmp_path):
    file = tmp_path / "labels.csv"
    save(file, blank([[p, label.upper()] for p, label in rows], range(12, 20)), "utf-8-sig", ";")
    sources = [stripes_folder, file]
    model = anyshift.train(sources, tmp_path / "run", settings=QUICK, method="erm", epochs=1)
    data = model.info["data"]
    assert (model.classes, data["training_images"] + data["validation_images"]) == (CLASSES, 60)
