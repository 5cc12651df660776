import dataclasses
import os
import pickle
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import topi_intel
from tests.support.plans import WEIGHTS, affine, expected, port, sample
from topi_intel import Error, Model
from topi_intel.runtime import archive, stored
from topi_intel.runtime.plan import Check, View


@pytest.fixture
def saved(tmp_path):
    Model(affine()).save(tmp_path / "net.tpi")
    return tmp_path / "net.tpi"


def test_round_trip_keeps_every_field(tmp_path):
    plan = affine()
    first = dataclasses.replace(plan.kernels[0], workload={"data": [1, 2]}, config={"template": "t"}, origin="tuned")
    plan = dataclasses.replace(
        plan,
        extensions=("cl_khr_fp16",),
        buffers=(*plan.buffers, 0, 4),
        constants={1: WEIGHTS.reshape(8, 8).T, 4: np.zeros((0, 3), np.int8), 5: np.array(7, np.int32)},
        inputs=(port('../"вход"\n', plan.inputs[0].view, dtype="float64", stored="float32"),),
        kernels=(first, *plan.kernels),
        checks=(Check(View(2, 0, 4), "bad"),),
    )
    Model(plan).save(tmp_path / "net.tpi")
    loaded = topi_intel.load(tmp_path / "net.tpi").plan
    assert dataclasses.replace(loaded, constants={}) == dataclasses.replace(plan, constants={})
    for index, array in plan.constants.items():
        assert_array_equal(loaded.constants[index], array, strict=True)


def test_a_file_of_version_1_still_runs():
    """Never make the fixture again. It is a 1x1 Conv with these weights and a Relu, compiled for intel/portable."""
    weights, bias = np.arange(15).reshape(5, 3) - 7, np.arange(5).reshape(5, 1, 1)
    x = np.random.default_rng(0).integers(-9, 9, (1, 3, 4, 4))
    (y,) = topi_intel.load(Path(__file__).parent / "fixtures" / "version1.tpi").run({"x": x})
    assert_array_equal(y, np.maximum(np.einsum("oc,nchw->nohw", weights, x) + bias, 0))


def test_saving_a_loaded_model_gives_the_same_file(saved):
    before, model = saved.read_bytes(), topi_intel.load(saved)
    model.save(saved)
    assert saved.read_bytes() == before
    assert_array_equal(model.run([sample()])[0], expected(sample()))


def test_every_altered_byte_and_every_cut_is_refused(saved):
    whole = saved.read_bytes()
    for at in range(len(whole)):
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x21]) + whole[at + 1 :]):
            with open(saved, "r+b") as file:
                file.write(content)
                file.truncate()
            with pytest.raises(Error, match="net.tpi"):
                topi_intel.load(saved)


def test_weights_changed_with_a_zip_tool_are_refused(saved, tmp_path):
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(tmp_path / "new.tpi", "w") as new:
        new.comment = old.comment
        for member in old.infolist():
            new.writestr(member, bytes(256) if member.filename.endswith(".bin") else old.read(member))
    with pytest.raises(Error, match="altered"):
        topi_intel.load(tmp_path / "new.tpi")


def test_a_newer_file_asks_for_an_upgrade(saved, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", archive.VERSION + 1)
        Model(affine()).save(saved)
    with pytest.raises(Error, match="newer topi-intel.*upgrade"):
        topi_intel.load(saved)


@pytest.mark.parametrize(
    "change",
    [
        {"buffers": (256, 256, 128, 256)},
        {"buffers": (256, 256, 256)},
        {"constants": {1: np.zeros(65, np.float32)}},
        {"inputs": (port("x", View(0, 0, 256), (5, 16)),)},
        {"inputs": (port("x", View(0, -128, 256)),)},
        {"outputs": (port("y", View(3, 0, 256), (2,), "object"),)},
    ],
)
def test_a_plan_that_does_not_hold_together_is_refused(saved, change):
    archive.write_plan(dataclasses.replace(affine(), **change), saved)
    with pytest.raises(Error, match="not hold a valid model"):
        topi_intel.load(saved)


def test_a_field_of_the_wrong_type_is_named(saved):
    archive.write_plan(dataclasses.replace(affine(), buffers=(256, 256.5, 256, 256)), saved)
    with pytest.raises(Error, match=r"not hold a valid model \(Expected `int`, got `float` - at `\$.buffers\[1\]`"):
        topi_intel.load(saved)


@pytest.mark.parametrize(
    "content, message",
    [
        (None, "cannot read"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x08\x08\x12\x07pytorch", "not a saved topi-intel model"),
    ],
)
def test_other_files(tmp_path, content, message):
    if content is not None:
        (tmp_path / "net.tpi").write_bytes(content)
    with pytest.raises(Error, match=message):
        topi_intel.load(tmp_path / "net.tpi")


def test_a_named_device_is_checked_on_loading(saved, pocl):
    Model(dataclasses.replace(affine(), extensions=("cl_intel_subgroups",))).save(saved)
    with pytest.raises(Error, match="needs cl_intel_subgroups"):
        topi_intel.load(saved, pocl.index)


def test_deployment_needs_no_compiler_and_no_home_folder(saved, tmp_path):
    script = f"""
import sys, numpy, topi_intel, topi_intel.cli
print(topi_intel.load({str(saved)!r}).run([numpy.ones((4, 16))])[0][0, 0])
assert topi_intel.cli.main(["run", {str(saved)!r}]) == 0
assert not {{"tvm", "tvm_ffi", "onnx"}} & set(sys.modules)
"""
    nowhere = str(saved / "not a folder")
    environment = os.environ | {"HOME": nowhere, "XDG_CACHE_HOME": nowhere}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("-1.0\n")


@pytest.fixture
def left_on_disk(monkeypatch):
    monkeypatch.setattr(archive, "_LEFT_ON_DISK_BYTES", 0)
    monkeypatch.setattr(stored, "_PIECE_BYTES", 100)


def test_weights_left_on_disk_outlive_their_file(saved, left_on_disk, tmp_path):
    before, model = saved.read_bytes(), topi_intel.load(saved)
    saved.unlink()
    assert_array_equal(model.run([sample()])[0], expected(sample()))
    assert_array_equal(pickle.loads(pickle.dumps(model.plan)).constants[1], affine().constants[1])
    model.save(saved)
    assert saved.read_bytes() == before


def test_a_file_overwritten_after_loading_is_noticed(saved, left_on_disk):
    plan, weights = affine(), np.ones(1 << 16, np.float32)
    Model(dataclasses.replace(plan, buffers=(*plan.buffers, weights.nbytes), constants={4: weights})).save(saved)
    model = topi_intel.load(saved)
    saved.write_bytes(saved.read_bytes().replace(weights.tobytes(), (2 * weights).tobytes()))
    with pytest.raises(Error, match="net.tpi.* has changed"):
        model.run([sample()])


def test_a_loaded_model_holds_no_copy_of_its_weights(saved):
    plan, weights = affine(), np.ones(1 << 23, np.float32)
    constants = {**plan.constants, 4: weights}
    Model(dataclasses.replace(plan, buffers=(*plan.buffers, weights.nbytes), constants=constants)).save(saved)
    tracemalloc.start()
    try:
        executor = topi_intel.load(saved).prepare()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < weights.nbytes / 4
    assert_array_equal(executor.read(View(4, 0, weights.nbytes), np.float32), weights)
