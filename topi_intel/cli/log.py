"""Show, merge or prune tuning logs. Needs no model and no device."""

from __future__ import annotations

import argparse
import dataclasses

from ..support.text import printable
from . import options

_ACTIONS = {
    "show": "for each device and workload: the best config, its gain, trials and failures",
    "merge": "write several logs as one, without repeats",
    "prune": "write only the records that decide a choice",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", title="actions", metavar="ACTION", required=True)
    for name, summary in _ACTIONS.items():
        action = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        action.add_argument("logs", nargs=1 if name == "prune" else "+", metavar="FILE", help="a tuning log")
        if name == "show":
            action.add_argument(
                "--plot", action=options.Once, metavar="FILE", help="draw the searches in a .png, .svg or .pdf file"
            )
        else:
            action.add_argument(
                "-o", "--output", action=options.Once, required=True, metavar="OUT", help="the log to write"
            )
        options.add_json(action)


def execute(args: argparse.Namespace) -> None:
    from ..tuning import merge_logs, prune_log, show_log

    if args.action == "show":
        if args.plot:
            options.check_output(args.plot, *args.logs)
        summary = show_log(args.logs)
        if args.plot:
            summary.plot(args.plot)
        report, text = summary.to_json(), str(summary)
    else:
        written = merge_logs(args.logs, args.output) if args.action == "merge" else prune_log(args.logs[0], args.output)
        report = {"file": args.output, **dataclasses.asdict(written)}
        text = printable(f"wrote {args.output}: {written.records} records kept, {written.dropped} dropped")
        text += f"; {written.unreadable} that cannot be read are copied as they are" * bool(written.unreadable)
    if args.json:
        options.print_json(report)
    else:
        print(text)
