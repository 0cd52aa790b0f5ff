"""`--effort max` with calibration."""

import numpy as np

import gguftool
from gguftool import formats
from gguftool.containers.source import open_model
from gguftool.core import Effort, Hints
from tests.support.texts import llama_scores, needs_torch, write_text
from tests.support.tiny_transformers import tiny_checkpoint


def converted(folder, family):
    needs_torch()
    gguftool.convert(tiny_checkpoint(folder / "hf", family), folder / "m.gguf")
    return folder / "m.gguf"


def test_llama_cpp_finds_the_tuned_file_closer_and_its_grids_stay_fixed_points(tmp_path):
    model, text = converted(tmp_path, "llama"), write_text(tmp_path / "text.txt", words=3000)
    options = {"calibrate": text, "threads": 1}
    (usual,) = gguftool.requant(model, "q4_sym128_all", tmp_path / "usual.gguf", **options)
    (tuned,) = gguftool.requant(model, "q4_sym128_all", tmp_path / "tuned.gguf", effort="max", **options)
    assert all(0 < tensor.error < 0.3 for tensor in tuned.tensors if tensor.type != "f32")
    tensors = open_model(tuned.files[0]).tensors
    for each in tuned.tensors:
        if each.type.startswith("q4_0_"):
            grid, values = formats.CODECS[each.type], tensors[each.name].values(0, tensors[each.name].rows)
            np.testing.assert_array_equal(grid.decode(grid.encode(values, Hints(Effort.FAST))), values)
    other = write_text(tmp_path / "other.txt", words=600, seed=1)
    assert llama_scores(model, tuned.files[0], other)["kld"] < llama_scores(model, usual.files[0], other)["kld"]
