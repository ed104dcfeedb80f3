"""Measures ktape and its peers on real Apache Kafka, checks their results, and prints Markdown tables."""

import argparse
import importlib
import pkgutil
import signal
import sys
import time
import traceback
from pathlib import Path
from types import ModuleType

from .rig import ROOT, Bench, Options, describe_machine, say


def benchmarks() -> dict[str, ModuleType]:
    found = pkgutil.iter_modules([str(ROOT / "bench")])
    names = [module.name for module in found if not module.ispkg and not module.name.startswith("_")]
    return {name: importlib.import_module(f"bench.{name}") for name in names}


def parse_arguments(modules: dict[str, ModuleType]) -> argparse.Namespace:
    rows = [f"  {name:12}{(module.__doc__ or '').splitlines()[0]}" for name, module in modules.items()]
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=__doc__,
        epilog="\n".join(["benchmarks:", *rows, "", "KTAPE=PATH measures that binary in place of a release build."]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME[:CASE,...]", help="such as backup:zstd,wide (default: all)")
    parser.add_argument("--runs", type=int, default=3, help="runs behind each median (default: 3)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every workload's size, for quick trials")
    parser.add_argument("--no-peers", action="store_true", help="measure ktape alone")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep Kafka running in DIR, with its workloads")
    parser.add_argument("--output", type=Path, default=ROOT / "target/bench", metavar="DIR", help="tables and charts")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name.partition(":")[0] not in modules:
            parser.error(f"no benchmark {name}; there are {', '.join(modules)}")
    if arguments.runs < 1 or arguments.scale <= 0:
        parser.error("--runs and --scale must be positive")
    return arguments


def main() -> int:
    # A job in the background inherits "ignore Ctrl-C", and Kafka Streams would inherit it from us and never stop.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    modules = benchmarks()
    arguments = parse_arguments(modules)
    options = Options(arguments.runs, arguments.scale, not arguments.no_peers, arguments.keep, arguments.output)
    failed = []
    with Bench.open(options) as bench:
        print(describe_machine(), end="\n\n", flush=True)
        for word in arguments.names or modules:
            name, _, cases = word.partition(":")
            start = time.monotonic()
            try:
                with bench.section(name, cases.split(",") if cases else []):
                    modules[name].run(bench)
            except Exception:  # the other benchmarks are still worth their time
                traceback.print_exc()
                failed.append(name)
            say(f"{name} took {time.monotonic() - start:.0f} s")
    if failed:
        say(f"failed: {', '.join(failed)}")
    return 1 if failed else 0


sys.exit(main())
