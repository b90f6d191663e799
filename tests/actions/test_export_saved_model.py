import os

import pytest
import tensorflow as tf

from orbitlite.actions import ExportFileManager, ExportSavedModel
from orbitlite.actions.export_saved_model import safe_normpath


@pytest.mark.parametrize(
    "path, normal", [("a//b/../c/", "a/c"), ("gs://a//b/", "gs://a/b"), ("s3://a/./b", "s3://a/b")]
)
def test_safe_normpath_keeps_the_scheme(path, normal):
    assert safe_normpath(path) == normal


@pytest.mark.parametrize("subdirectory", [None, "sub"])
@pytest.mark.parametrize("keep, kept", [(2, [10, 11]), (-1, range(12)), (0, range(12))])
def test_ids_count_on_across_restarts_and_the_highest_are_kept(tmp_path, subdirectory, keep, kept):
    base = f"{tmp_path}/run[1]/model"
    os.makedirs(f"{base}-notes")
    for _ in range(12):
        files = ExportFileManager(base, keep, subdirectory=subdirectory)
        os.makedirs(files.next_name())
        files.clean_up()
    assert files.managed_files == [f"{base}-{i}" + ("/sub" if subdirectory else "") for i in kept]
    assert os.path.exists(f"{base}-notes")


class Scaler(tf.Module):
    def __init__(self):
        self.scale = tf.Variable(2.0)

    @tf.function(input_signature=[tf.TensorSpec([])])
    def __call__(self, x):
        return {"y": self.scale * x}


@pytest.mark.parametrize("scheme", ["", "ram://"])
def test_an_export_replaces_one_of_the_same_id_and_a_killed_jobs_leftovers(tmp_path, scheme):
    folder, model = f"ram://{tmp_path.name}" if scheme else str(tmp_path), Scaler()
    tf.io.gfile.makedirs(f"{folder}/.model-7.partial")
    files = ExportFileManager(f"{folder}/model", next_id_fn=lambda: 7)
    export = ExportSavedModel(model, files, model.__call__)
    export({})
    model.scale.assign(5.0)
    export({})
    served = tf.saved_model.load(f"{folder}/model-7").signatures["serving_default"]
    assert served(tf.constant(2.0))["y"] == 10
    assert tf.io.gfile.listdir(folder) == ["model-7"]
