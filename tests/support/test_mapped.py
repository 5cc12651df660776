import numpy as np
import onnx

import topi_intel
from tests.support.models import make_model, node, normal
from topi_intel.support import cache, mapped


def test_a_large_file_is_mapped_only_on_request(tmp_path):
    data = np.random.default_rng(0).integers(256, size=2**24, dtype=np.uint8)
    data.tofile(tmp_path / "data")
    with (tmp_path / "data").open("rb") as file:
        assert not mapped.is_mapped(mapped.read(file, 3, 100))
        with mapped.mapping():
            part = mapped.read(file, 3, 10_000)
            mapped.drop_pages()
            assert mapped.is_mapped(part) and not mapped.is_mapped(mapped.detached(part))
            np.testing.assert_array_equal(part, data[3:10_003])


def test_a_compiled_model_no_longer_needs_its_external_data(tmp_path, intel_device):
    # The bytes leave the last floats off their alignment.
    weights = {"table": normal(2**16, 64), "bytes": np.ones(3, np.uint8), "w": normal(64, 16)}
    nodes = [node("Gather", ["table", "x"], ["rows"]), node("MatMul", ["rows", "w"], ["y"])]
    feeds = {"x": np.array([5, 2**16 - 1])}
    onnx.save(
        make_model(nodes, feeds, weights),
        tmp_path / "m.onnx",
        save_as_external_data=True,
        location="data",
        size_threshold=0,
    )
    with cache.bypassed():
        model = topi_intel.compile(tmp_path / "m.onnx", device=intel_device)
    with (tmp_path / "data").open("r+b") as file:
        file.write(bytes((tmp_path / "data").stat().st_size))
    np.testing.assert_allclose(model.run(feeds)[0], weights["table"][feeds["x"]] @ weights["w"], atol=1e-4)
