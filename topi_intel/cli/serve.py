"""Offer this machine's device to tuners, through a TVM RPC tracker."""

from __future__ import annotations

import argparse
import logging

from . import options

_LOOPBACK = ("127.0.0.1", "::1", "localhost")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tracker", required=True, metavar="HOST:PORT", help="the tracker to register with")
    add("--key", required=True, help="a name that all workers with this kind of device share")
    add("--device", help="an index from `topi-intel devices`, or part of a name")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=options.positive, default=9091, help="the first port to try (default: 9091)")


def execute(args: argparse.Namespace) -> None:
    from ..tuning.tracker import Queue
    from ..tuning.worker import serve

    queue, warn = Queue.parse(args.tracker, args.key), logging.getLogger("topi_intel").warning
    if args.host not in _LOOPBACK:
        warn("TVM RPC has no authentication: anyone who can reach %s can run code on this machine", args.host)
    elif queue.host not in _LOOPBACK:
        warn("Only tuners on this machine, or at the end of an SSH tunnel, can reach %s; see --host", args.host)
    serve(queue, args.device, args.host, args.port)
