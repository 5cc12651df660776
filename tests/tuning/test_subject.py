import numpy as np
import pytest

from tests.support.models import make_model, node, normal
from topi_intel.kernels.conv.winograd import WinogradConfig
from topi_intel.target import cpu_family
from topi_intel.tuning.subject import Subject
from topi_intel.workloads import Conv2d


@pytest.mark.parametrize(("fused", "launches"), [(True, 1), (False, 3)])
def test_uses_are_counted_however_many_launches_each_takes(fused, launches):
    nodes = [node("Conv", [f"v{i}", "w"], [f"v{i + 1}"], pads=[1] * 4) for i in range(4)]
    model = make_model(nodes, {"v0": (1, 16, 4, 4)}, {"w": normal(16, 16, 3, 3)}, outputs=["v4"])
    conv, subject = Conv2d((1, 16, 4, 4), (16, 16, 3, 3), padding=1), Subject(model, None, "float32")
    plan = subject.plan(cpu_family(8), {conv: WinogradConfig(share="direct", fused=fused)})
    layer = subject.layers(plan)[conv]
    assert layer.count == 4
    assert layer.seconds(np.ones((1, len(plan.kernels)))) == [launches]
