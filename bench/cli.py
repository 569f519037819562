"""The `int8-attention` command."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from . import command, doctor, output
from .quality import command as quality
from .quality.scores import Scores
from .stored import OtherFormat


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Redirected on Windows, its code page may lack a path's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="int8-attention")
    commands = parser.add_subparsers(required=True, dest="command")

    benchmark = commands.add_parser("benchmark", help="check and time the kernel beside its peers")
    command.add_arguments(benchmark)
    benchmark.set_defaults(run=command.run)

    videos = commands.add_parser("quality", help="time against PSNR of a small video model, for every kernel")
    quality.add_arguments(videos)
    videos.set_defaults(run=quality.run)

    report = commands.add_parser("report", help="write Markdown and figures from a benchmark's JSON, with no GPU")
    report.add_argument("results", type=Path, help=f"a {output.RESULTS_FILE} or a {quality.SCORES_FILE}")
    report.add_argument("--output", type=Path, metavar="FOLDER", help="default: the folder of the results")
    report.set_defaults(run=_report)

    commands.add_parser("doctor", help="check this machine, for a bug report").set_defaults(run=lambda _: doctor.run())

    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog} {arguments.command}: {error}\n")


def _report(arguments: argparse.Namespace) -> int:
    folder = arguments.output or arguments.results.parent
    try:
        print(quality.render(Scores.from_json(arguments.results.read_bytes(), str(arguments.results)), folder))
    except OtherFormat:
        print(output.render(output.read(arguments.results), folder))
    return 0
