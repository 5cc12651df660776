import os
import subprocess
import time
from contextlib import closing

import pytest

from tests.tuning.processes import kill_and_see_children_follow, started
from topi_intel.tuning.process import Child, Failure


def test_a_child_is_replaced_after_each_way_to_fail():
    with closing(Child(os.getpid)) as child:
        first = child.call(60, os.getpid)
        with pytest.raises(Failure, match="run: ValueError"):
            child.call(60, int, "x")
        assert child.call(60, os.write, 1, b"a driver prints\n") == 16
        assert child.call(60, os.getpid) == first != os.getpid()
        with pytest.raises(Failure, match="crash: .*Abort.*a driver prints"):
            child.call(60, os.abort)
        with pytest.raises(Failure, match="timeout"):
            child.call(0.2, time.sleep, 600)
        assert child.call(60, os.getpid) != first


def test_a_hung_child_does_not_outlive_a_killed_parent():
    script = """if True:
        import os, threading, time
        from topi_intel.tuning.process import Child
        child = Child(os.getpid)
        child.start()
        threading.Timer(0.2, print, kwargs={"flush": True}).start()
        child.call(600, time.sleep, 600)
    """
    with started("-c", script, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        kill_and_see_children_follow(parent)
