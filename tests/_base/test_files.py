"""Names from stored files stay inside their folders, and a path's scheme is checked."""

import os

import pytest

from orbitlite._base import files


@pytest.mark.parametrize("name", ["../a", "a/../../b", "/etc/a", "", "a\0", "s3://a/b", None, 3])
@pytest.mark.parametrize("folder", ["run", "ram://run"])
def test_a_name_that_leaves_its_folder_is_refused(folder, name):
    with pytest.raises(files.OutsideFolder, match="not the name of a file inside .*run"):
        files.inside(folder, name)


def test_links_may_lead_to_the_folder_and_within_it_but_not_out_of_it(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "alias").symlink_to("model")
    for name, target in {"own": "sub/a", "file": "../model-2/a", "sub": "real", "up": ".."}.items():
        (folder / name).symlink_to(target)
    assert files.inside(f"{tmp_path}/alias", "own") == f"{tmp_path}/alias/own"
    for name in ("file", "up/a"):
        with pytest.raises(files.OutsideFolder, match="is a link to .*outside its folder"):
            files.inside(str(folder), name)


def test_a_snapshot_of_hugging_faces_cache_may_link_to_its_blobs_alone(tmp_path):
    repo = tmp_path / "models--a--b"
    (snapshot := repo / "snapshots" / "0123").mkdir(parents=True)
    (repo / "blobs").mkdir()
    (repo / "blobs" / "shared").symlink_to("../../blobs/ab/abcd")
    (repo / "blobs" / "planted").symlink_to("../../token")
    for name in ("own", "shared", "planted"):
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    for name in ("own", "shared"):
        assert files.inside(str(snapshot), name) == f"{snapshot}/{name}"
    with pytest.raises(files.OutsideFolder):
        files.inside(str(snapshot), "planted")


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_write_replaces_a_link_and_leaves_its_target(tmp_path, link):
    (notes := tmp_path / "notes").write_text("mine")
    link(notes, tmp_path / "a.partial")
    files.replace(f"{tmp_path}/a", "new")
    assert (notes.read_text(), (tmp_path / "a").read_text()) == ("mine", "new")


def test_a_scheme_without_a_file_system_is_named_and_its_credentials_are_not():
    with pytest.raises(ValueError, match="`model_dir` starts with s3://.*ram://.*Mount") as error:
        files.checked("model_dir", "s3://key:secret@bucket/run")
    assert "secret" not in str(error.value)
    assert files.checked("model_dir", "ram://run") == "ram://run"
