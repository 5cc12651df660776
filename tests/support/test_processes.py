import os
import subprocess
import time
from contextlib import closing

import pytest

from tests.support.children import kill_and_see_children_follow, started
from topi_intel import Error
from topi_intel.support.processes import Child, Failure, Pool, shared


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
        from topi_intel.support.processes import Child
        child = Child(os.getpid)
        child.start()
        threading.Timer(0.2, print, kwargs={"flush": True}).start()
        child.call(600, time.sleep, 600)
    """
    with started("-c", script, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        kill_and_see_children_follow(parent)


def test_classes_of_a_script_reach_a_child_and_come_back_as_themselves():
    script = """if True:
        import builtins, dataclasses, functools
        from topi_intel.support.processes import Pool

        @dataclasses.dataclass(frozen=True)
        class Knobs:
            rows: int

        def make(rows):
            return builtins.known(rows)

        pool = Pool(1, functools.partial(lambda kind: setattr(builtins, "known", kind), Knobs))
        assert pool.map(lambda child, rows: child.call(60, make, rows), [1, 2]) == [Knobs(1), Knobs(2)]
        pool.close()
    """
    with started("-c", script) as parent:
        assert parent.wait(120) == 0


def test_the_caller_gets_all_the_work_of_children_that_cannot_start():
    with closing(Pool(1, os.abort)) as pool:
        with pytest.raises(Error, match="cannot start a child process.*Abort"):
            pool.ready()
        jobs = {text: pool.submit(lambda child, text: child.call(60, int, text), text) for text in "123"}
        assert sorted(shared(jobs, 60)) == [("1", None), ("2", None), ("3", None)]
