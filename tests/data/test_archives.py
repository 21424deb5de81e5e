import io
import shutil
import tarfile
import zipfile

import pytest

from anyshift.core.errors import UserError
from anyshift.data import archives, extract_archive, load_images
from tests.data.pictures import SMALL, everything, names, stack, write


def pack(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return path
    with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w") as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            if isinstance(data, tuple):
                (info.type, info.linkname), data = data, b""
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


@pytest.mark.parametrize("format", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_reads_like_its_folder_and_is_read_again_once_changed(tmp_path, format):
    def load():
        archive = shutil.make_archive(tmp_path / "pets", format, tmp_path / "in")
        return archive, load_images(archive, SMALL)

    write(tmp_path / "in", "top/café/a.png", "top/dog/b.png", "__MACOSX/top/dog/._b.png")
    archive, images = load()
    assert (images.name, names(images)) == ("pets", ["café", "dog"])
    assert images.paths[1] == f"{archive}/top/dog/b.png"
    assert (everything(images) == stack(2)).all()
    write(tmp_path / "in", "top/dog/b.png", first_seed=2)
    assert (everything(load()[1]) == stack(3)[[0, 2]]).all()


@pytest.mark.parametrize("suffix", [".zip", ".tar"])
@pytest.mark.parametrize("name", ["../out.txt", "a/../../out.txt", "..\\out.txt", "{}/out.txt"])
def test_nothing_is_written_outside_the_folder(tmp_path, suffix, name):
    archive = pack(tmp_path / f"a{suffix}", {name.format(tmp_path): b"x"})
    with pytest.raises(UserError, match="outside its folder"):
        extract_archive(archive, tmp_path / "into")
    assert not (tmp_path / "out.txt").exists()


@pytest.mark.parametrize("suffix", [".zip", ".tar"])
def test_a_link_to_a_file_in_the_archive_becomes_a_copy(tmp_path, suffix):
    (tmp_path / "outside").write_bytes(b"not packed")
    links = {"cat/a": "../all/a", "cat/b": "../../outside", "cat/c": str(tmp_path / "outside")}
    if suffix == ".tar":
        files = {name: (tarfile.SYMTYPE, target) for name, target in links.items()}
        pack(tmp_path / "a.tar", files | {"all/a": b"x"})
    else:
        with zipfile.ZipFile(pack(tmp_path / "a.zip", {"all/a": b"x"}), "a") as archive:
            for name, target in links.items():
                (info := zipfile.ZipInfo(name)).external_attr = 0o120777 << 16
                archive.writestr(info, target)
    extract_archive(tmp_path / f"a{suffix}", tmp_path / "into")
    (copy,) = (tmp_path / "into/cat").iterdir()
    assert (copy.name, copy.read_bytes(), copy.is_symlink()) == ("a", b"x", False)


def test_links_are_never_made(tmp_path):
    files = {"up": (tarfile.SYMTYPE, ".."), "up/out.txt": b"x"}
    files["copy.txt"] = (tarfile.LNKTYPE, "up/out.txt")
    extract_archive(pack(tmp_path / "a.tar", files), tmp_path / "into")
    assert not (tmp_path / "out.txt").exists()
    assert (tmp_path / "into/copy.txt").read_bytes() == b"x"


@pytest.mark.parametrize("suffix", [".zip", ".tgz"])
def test_expansion_is_refused_before_it_is_written(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(archives, "ALLOWANCE", 1000)
    with pytest.raises(UserError, match="expands past the limit"):
        extract_archive(pack(tmp_path / f"a{suffix}", {"zeros": bytes(2**21)}), tmp_path / "into")
    assert not list((tmp_path / "into").iterdir())


@pytest.mark.parametrize(("suffix", "kept"), [(".zip", 150), (".tgz", 70), (".tar", 1024)])
def test_half_an_archive_is_named(tmp_path, suffix, kept):
    archive = pack(tmp_path / f"a{suffix}", {"a": b"first", "b": b"second"})
    archive.write_bytes(archive.read_bytes()[:kept])
    with pytest.raises(UserError, match="not a complete zip or tar archive"):
        extract_archive(archive, tmp_path / "into")


@pytest.mark.parametrize("suffix", [".zip", ".tar"])
def test_nesting_has_a_limit(tmp_path, suffix):
    extract_archive(pack(tmp_path / f"a{suffix}", {"a/" * 64 + "x": b"x"}), tmp_path / "into")
    assert (tmp_path / "into" / ("a/" * 64) / "x").read_bytes() == b"x"
    with pytest.raises(UserError, match="limit of 64 folders"):
        extract_archive(pack(tmp_path / f"a{suffix}", {"b/" * 1500 + "x": b"x"}), tmp_path / "into")


@pytest.mark.parametrize("suffix", [".zip", ".tar"])
def test_backslashes_separate_folders(tmp_path, suffix):
    extract_archive(pack(tmp_path / f"a{suffix}", {".\\cat\\a": b"x"}), tmp_path / "into")
    assert (tmp_path / "into/cat/a").read_bytes() == b"x"


def test_a_web_page_is_named(tmp_path):
    (tmp_path / "a.zip").write_text("<!DOCTYPE html><title>Sign in</title>")
    with pytest.raises(UserError, match="a web page"):
        extract_archive(tmp_path / "a.zip", tmp_path / "into")
