"""The caches of models and of lowered kernels give what the compiler would, or nothing."""

import dataclasses
import functools
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import topi_intel
from tests.support.models import make_model, node, normal
from topi_intel import api, cli, compiling, notices, registry
from topi_intel.analysis import gpu_compiler
from topi_intel.choices.log import append
from topi_intel.choices.records import Record
from topi_intel.errors import TuningLogWarning
from topi_intel.frontend.onnx import table
from topi_intel.planning import lowering
from topi_intel.support import cache
from topi_intel.support.processes import Pool
from topi_intel.workloads import Workload

X, W = normal(2, 16), normal(16, 16)


def save(weight=W, **options):
    onnx.save(make_model([node("MatMul", ["x", "w"], ["y"])], {"x": ["n", 16]}, {"w": weight}), "m.onnx", **options)


def compile(**options):
    return topi_intel.compile("m.onnx", **{"input_shapes": {"x": (2, 16)}, **options})


def spy(monkeypatch, module, name):
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **options: calls.append(args) or real(*args, **options))
    return calls


@pytest.fixture(autouse=True)
def compiles(own_cache, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_converter_modules", set())  # Other tests register converters.
    monkeypatch.chdir(tmp_path)
    save()
    return spy(monkeypatch, api, "compile")


@pytest.fixture
def lowered(monkeypatch):
    return spy(monkeypatch, lowering, "lower")


def test_a_second_process_imports_neither_tvm_nor_onnx():
    np.save("x.npy", X)
    arguments = "run m.onnx --input x.npy -o y.npy".split()
    assert cli.main(arguments) == 0
    os.remove("y.npy")
    script = f"""if True:
        import sys, topi_intel.cli
        assert topi_intel.cli.main({arguments}) == 0
        assert not {{"tvm", "tvm_ffi", "onnx", "ml_dtypes"}} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True)
    assert_allclose(np.load("y.npy"), X @ W, atol=1e-5)


@pytest.mark.parametrize(
    "option",
    [
        {"input_shapes": {"x": (3, 16)}},
        {"precision": "float16"},
        {"target": "intel/gen9"},
        {"untuned": True},
        {"check": True},
    ],
    ids=lambda option: next(iter(option)),
)
def test_each_option_has_an_entry_of_its_own(compiles, option):
    models = [compile(), compile(**option), compile(), compile(**option)]
    assert len(compiles) == 2
    assert [model.kernels for model in models[:2]] == [model.kernels for model in models[2:]]


def test_a_message_is_found_by_its_graph_and_weights(compiles):
    for weight in W, W, 2 * W:
        message = make_model([node("MatMul", ["x", "w"], ["y"])], {"x": X}, {"w": weight})
        assert_allclose(topi_intel.compile(message).run([X])[0], X @ weight, atol=1e-5)
    assert len(compiles) == 2


def test_another_device_or_compiler_compiles_anew(compiles, lowered, monkeypatch):
    device = compile().device
    compile(device=dataclasses.replace(device, name="another"))
    assert (len(compiles), len(lowered)) == (2, 1)
    for module in (compiling, lowering):
        monkeypatch.setattr(module, "compiler_version", lambda: "another")
    compile()
    assert (len(compiles), len(lowered)) == (3, 2)


@pytest.mark.parametrize("external", [False, True])
def test_new_weights_are_seen_whatever_the_date(compiles, external):
    if external:
        save(save_as_external_data=True, location="w.bin", size_threshold=0)
    path = Path("w.bin" if external else "m.onnx")
    compile(), compile()
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(W.tobytes(), (2 * W).tobytes()))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_allclose(compile().run([X])[0], X @ (2 * W), atol=1e-5)
    assert len(compiles) == 2


@pytest.mark.parametrize("put_back", ["during", "after"])
@pytest.mark.parametrize("name", ["m.onnx", "w.bin"])
def test_a_file_that_changes_during_a_compile_is_not_remembered(monkeypatch, name, put_back):
    if name == "w.bin":
        save(save_as_external_data=True, location=name, size_threshold=0)
    path, real = Path(name), api.compile
    original = path.read_bytes()

    def compile_other_weights(*args, **options):
        if name == "w.bin":
            notices.reading(path.absolute()), notices.reading(path)
        path.write_bytes(original.replace(W.tobytes(), (2 * W).tobytes()))
        model = real(*args, **options)
        if put_back == "during":
            path.write_bytes(original)
        return model

    with monkeypatch.context() as patch:
        patch.setattr(api, "compile", compile_other_weights)
        assert_allclose(compile().run([X])[0], X @ (2 * W), atol=1e-5)
    path.write_bytes(original)
    assert_allclose(compile().run([X])[0], X @ W, atol=1e-5)


def test_a_scripts_converter_is_followed(monkeypatch):
    def scaled(factor, node):
        return node.compute(node.shape(), lambda at, x: x(*at) * factor, node.tensor(0))

    compile()
    monkeypatch.setitem(table.CONVERTERS, ("", "MatMul"), None)
    for factor in (2, 3):
        table.converter("MatMul")(functools.partial(scaled, factor))
        assert_allclose(compile().run([X])[0], X * factor)


@pytest.mark.parametrize("given", [True, False], ids=["tuning_log", "use_log"])
def test_a_log_that_grows_is_followed_and_its_messages_come_again(compiles, caplog, given):
    def with_log():
        if given:
            return compile(tuning_log="log.jsonl")
        with topi_intel.use_log("log.jsonl"):
            return compile()

    model = compile()
    Path("log.jsonl").touch()
    for level in (logging.ERROR, logging.INFO):  # Nobody listens the first time.
        with caplog.at_level(level, "topi_intel"), pytest.warns(TuningLogWarning, match="covers none"):
            with_log()
    assert len(compiles) == 2 and "covers 0 of 1 workloads" in caplog.text
    workload = Workload.from_json(model.kernels[0].workload)
    config = topi_intel.configs(workload)[-1]
    append("log.jsonl", [Record(model.device.identity, model.target, workload, config, 1.0)])
    assert with_log().kernels[0].config == config.to_json()


def test_the_compiler_speaks_only_through_notices():
    """Anything else would be lost on a hit."""
    package = Path(topi_intel.__file__).parent
    skipped = {"analysis", "cli", "notices.py", "runtime", "tuning"}
    files = [path for path in package.rglob("*.py") if path.relative_to(package).parts[0] not in skipped]
    assert [path for path in files if re.search(r"warnings\.warn\(|\.warning\(", path.read_text("utf-8"))] == []


def test_a_scripts_own_operators_keep_whole_models_out_of_the_cache(compiles, monkeypatch):
    compile()
    monkeypatch.setattr(registry, "additions", lambda: [spy])
    compile(), compile()
    assert len(compiles) == 3


def test_an_installed_operator_package_is_part_of_the_key(compiles, tmp_path, monkeypatch):
    compile()
    for version in (1, 2):
        site = tmp_path / f"site{version}"
        (site / "plugin-1.dist-info").mkdir(parents=True)
        (site / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
        (site / "plugin-1.dist-info/entry_points.txt").write_text("[topi_intel.operators]\nmine = plugin\n")
        (site / "plugin.py").write_text(f"version = {version}")
        monkeypatch.syspath_prepend(site)
        compile(), compile()
        assert len(compiles) == 1 + version


def test_damaged_or_exchanged_entries_are_not_used(compiles):
    compile()
    entries = {
        entry.path: entry.path.read_bytes() for store in (cache.MODELS, cache.KERNELS) for entry in store.entries()
    }
    (plan,) = (path for path, content in entries.items() if content.startswith(b"PK\3\4"))
    for path, content in entries.items():
        for damaged in (content[:-1], content[:70] + bytes([content[70] ^ 1]) + content[71:]):
            cache.MODELS.clear() if path.parent == cache.KERNELS.folder else None
            path.write_bytes(damaged)
            assert_allclose(compile().run([X])[0], X @ W, atol=1e-5)
            assert path.read_bytes() == content
    compile(input_shapes={"x": (3, 16)}).save(plan)
    assert compile().inputs[0].shape == (2, 16)


def chain(*activations):
    names = ["x", *(f"h{index}" for index in range(len(activations) - 1)), "y"]
    nodes = []
    for index, activation in enumerate(activations):
        nodes += [
            node("MatMul", [names[index], "w"], [f"p{index}"]),
            node(activation, [f"p{index}"], [names[index + 1]]),
        ]
    return make_model(nodes, {"x": X}, {"w": W})


def test_a_kernel_is_the_same_wherever_it_stands_and_is_lowered_once(lowered):
    first, second = (topi_intel.compile(chain(*order)).kernels for order in (["Relu", "Tanh"], ["Tanh", "Relu"]))
    assert [kernel.source for kernel in first] == [kernel.source for kernel in reversed(second)]
    assert first[0].name != first[1].name and len(lowered) == 2


def test_constants_that_differ_in_their_last_digit_get_kernels_of_their_own():
    workload, one = topi_intel.workloads.Dense(data=(2, 16), weight=(16, 16)), np.float32(1.1)
    factors = [float(one), float(np.nextafter(one, np.float32(2)))]
    models = [topi_intel.compile(workload, epilogue=lambda x, factor=factor: x * 0 + factor) for factor in factors]
    assert [model.run([X, W])[0][0, 0] for model in models] == factors


def test_inspecting_a_cached_model_shows_its_tir():
    compile(target="intel/xe-lp")
    model, tir = gpu_compiler._compile("m.onnx", {"target": "intel/xe-lp", "input_shapes": {"x": (2, 16)}})
    assert all("prim_func" in tir[kernel.name] for kernel in model.kernels)


@pytest.mark.slow
def test_other_processes_lower_the_same_kernels(lowered, monkeypatch):
    model = chain("Relu", "Tanh", "Sigmoid")
    with cache.bypassed():
        expected = topi_intel.compile(model, target="intel/gen9").kernels
    lowered.clear()
    monkeypatch.setattr(api, "cores", lambda: 2)
    monkeypatch.setattr(lowering, "_WORTH_SHARING_FUNCTIONS", 2)
    monkeypatch.setattr(Pool, "has_idle_child", lambda pool: pool.ready() or True)
    submit = Pool.submit
    monkeypatch.setattr(Pool, "submit", lambda *arguments: (job := submit(*arguments)).exception(60) or job)
    assert topi_intel.compile(model, target="intel/gen9").kernels == expected
    assert len(lowered) == 1
