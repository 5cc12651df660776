"""A real tracker and real workers, on loopback."""

import contextlib
import socket
import threading

import psutil
import pytest
from tvm.rpc.tracker import Tracker

import topi_intel
from tests.support.children import kill_and_see_children_follow, started, wait_until
from topi_intel.choices.log import read_log
from topi_intel.cli import main
from topi_intel.runtime import find_device
from topi_intel.tuning import remote
from topi_intel.tuning.tracker import Queue
from topi_intel.workloads import Dense

DENSE = Dense((16, 64), (64, 64))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def address():
    port = free_port()
    tracker = Tracker("127.0.0.1", port, port + 1, silent=True)
    yield f"127.0.0.1:{tracker.port}"
    tracker.terminate()


def worker(address, key):
    return started("-m", "topi_intel", "serve", "--tracker", address, "--key", key, "--port", free_port())


@pytest.mark.slow
def test_two_workers_share_the_trials_and_one_that_dies_loses_none(address, tmp_path, monkeypatch, caplog):
    log, queue = tmp_path / "log.jsonl", Queue.parse(address, "pair")
    with worker(address, "pair") as doomed, worker(address, "pair") as survivor:
        wait_until(lambda: queue.free_workers().get("pair") == 2)
        for process in (doomed, survivor):
            sockets = [c for child in psutil.Process(process.pid).children() for c in child.net_connections()]
            assert [c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN] == ["127.0.0.1"]

        # Both have a batch in hand when one is killed.
        both = threading.Barrier(2, lambda: kill_and_see_children_follow(doomed), timeout=300)
        batches, measure = [], remote._Worker.measure

        def interrupted(self, batch):
            batches.append(batch)
            if len(batches) <= 2:
                both.wait()
            return measure(self, batch)

        monkeypatch.setattr(remote._Worker, "measure", interrupted)
        report = topi_intel.tune(DENSE, log, trials=10, tracker=address, key="pair")

        *trials, decision = read_log(log)
        assert len(batches) == 3 and batches[2] in batches[:2] and "A worker is lost (run)" in caplog.text
        assert len(trials) == len({record.config for record in trials if record.seconds}) == report.new_trials == 10
        assert decision.final and decision.device == find_device().identity
        wait_until(lambda: queue.free_workers()["pair"] == 1)


def test_without_a_worker_the_wait_ends(address, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "WAIT_SECONDS", 0.3)
    with pytest.raises(topi_intel.Error, match=f"no worker with the key 'none'.*serve --tracker {address} --key none"):
        topi_intel.tune(DENSE, tmp_path / "log.jsonl", tracker=address, key="none")


def test_without_a_tracker_both_commands_say_how_to_start_one(tmp_path, capfd):
    with contextlib.closing(socket.socket()) as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(topi_intel.Error, match="no RPC tracker answers.*rpc_tracker --host 127.0.0.1"):
            topi_intel.tune(DENSE, tmp_path / "log.jsonl", tracker=address, key="k")
        assert main(["serve", "--tracker", address, "--key", "k"]) == 1
    assert "no RPC tracker answers" in capfd.readouterr().err
