"""Peak memory of record and restore on the zstd workload, and on ten times as much."""

import shutil

from .rig import COST_HEADINGS, ZSTD, Bench, Cost, check, cost_cells, measure


def run(bench: Bench) -> None:
    workload = ZSTD.times(bench.scale)
    source, cassette = bench.judge.fill(workload), bench.scratch / "source"
    measure(bench.ktape(f"record -t {source} --until now --cassette {cassette}"))
    rows = []
    for copies in (1, 10):
        records = copies * workload.records
        with bench.judge.topic(workload.partitions) as topic:
            # Java's producer would take minutes over this.
            flags = f"--playback-rate 0 --timestamps original --number-of-runs {copies}"
            measure(bench.ktape(f"play {cassette} -t {topic} {flags}"))
            costs = round_trip(bench, topic, workload.partitions, records)
        rows += [[f"{records:,}", job, *cost_cells([cost])] for job, cost in costs.items()]
    bench.table("Memory at ten times the data (one run)", ["Records", "Job", *COST_HEADINGS], rows)


def round_trip(bench: Bench, topic: str, partitions: int, records: int) -> dict[str, Cost]:
    cassette = bench.scratch / "cassette"
    costs = {"record": measure(bench.ktape(f"record -t {topic} --until now --cassette {cassette}"))}
    with bench.judge.topic(partitions) as target:
        costs["restore"] = measure(bench.ktape(f"restore {cassette} --topic-map {topic}={target}"))
        check(bench.judge.written(target) == records, "not every record was restored")
    shutil.rmtree(cassette)
    return costs
