"""`int8-attention benchmark`: from arguments to tables, files and an exit code."""

import argparse
import math
import time
from pathlib import Path

import torch

from . import output, peers, shapes, tables
from .contenders import variants
from .machine import describe_machine
from .problem import DTYPES
from .results import Results, passed
from .runner import DEFAULT_ROUNDS, Benchmark
from .saving import save_at_end, save_so_far
from .sources import load_kernel
from .terminal import INTERRUPTED, choose_card, clear_progress, count, show_progress
from .trial import DeviceLost


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    names = ", ".join([*shapes.GROUPS, *shapes.SHAPES])
    add("shapes", nargs="*", default=["flux"], help=f"{names}, or sizes such as 1x24x4096x128 (default: flux)")
    add("--sweep", nargs="*", type=count, metavar="TOKENS", help="also run the first shape at these lengths")
    add("--dtype", nargs="+", choices=DTYPES, default=["bf16"], help="default: bf16")
    add("--variants", nargs="+", default=["fast", "accurate"], metavar="NAME", help="such as fast or fast@sm_89")
    add("--peers", nargs="*", choices=peers.PEERS, default=peers.PEERS, metavar="NAME", help=", ".join(peers.PEERS))
    add("--rounds", type=count, default=DEFAULT_ROUNDS, help="timed rounds for each shape (default: %(default)s)")
    add("--seconds", type=count, default=math.inf, help="time budget: fewer rounds first, then fewer shapes")
    add("--device", type=int, default=0, help="index of the GPU (default: 0)")
    add("--kernel", metavar="SOURCE", help="load our kernel through `kernels`, from a folder or a Hub id")
    add("--trust-remote-code", action="store_true", help="let --kernel run the code of any Hub publisher")
    add("--cache", type=Path, metavar="FOLDER", help="compile cache; an empty one gives the cold first-call time")
    add("--output", type=Path, metavar="FOLDER", help="results already there are added to (default: a new folder)")


def run(arguments: argparse.Namespace) -> int:
    benchmark, results = _prepare(arguments)
    folder = arguments.output or Path("benchmark-results", time.strftime("%Y%m%d-%H%M%S"))
    file = output.ResultsFile(folder, results)
    print(tables.heading(results), flush=True)
    stopped = 0
    try:
        for row in benchmark.run(results, show_progress):
            save_so_far(file.save)
            clear_progress()
            print("\n" + tables.plain(tables.shape_table(row, results.baseline, tables.TERMINAL)), flush=True)
    except KeyboardInterrupt:
        stopped = INTERRUPTED
        results.notes.append("The run was interrupted.")
    except DeviceLost as error:
        stopped = 1
        results.notes.append(f"{error}. CUDA cannot go on in this process: run the other shapes again without it.")
    clear_progress()
    save_at_end(file.save, file.path, results.to_json())
    for table in tables.overview(file.results):
        print("\n" + tables.plain(table))
    print("", *tables.notes(file.results), output.render(file.results, folder), sep="\n")
    code = stopped or int(not passed(results.rows))
    print({0: "PASS", INTERRUPTED: "INTERRUPTED"}.get(code, "FAIL"))
    return code


def _prepare(arguments: argparse.Namespace) -> tuple[Benchmark, Results]:
    chosen = shapes.select(arguments.shapes)
    if arguments.sweep is not None:
        chosen += [chosen[0].at_length(tokens) for tokens in arguments.sweep or shapes.SWEEP_LENGTHS]
    device = choose_card(arguments.device)
    kernel = load_kernel(arguments.kernel, arguments.trust_remote_code)
    if arguments.cache:
        kernel.set_cache_directory(arguments.cache)
    ours = variants(kernel, arguments.variants)

    results = Results(describe_machine(device, kernel), peers.SDPA.name)
    benchmark = Benchmark(device, ours, [peers.SDPA], chosen, arguments.dtype, arguments.rounds, arguments.seconds)
    if not benchmark.fall_back(results):
        with torch.cuda.device(device):
            found, results.absent = peers.load(arguments.peers)
        benchmark.peers += found
    return benchmark, results
