"""Record and restore of 300 topics with 3,000 partitions, then of ten times the data, within 200 open files."""

import shutil
from concurrent.futures import ThreadPoolExecutor

from .rig import COST_HEADINGS, Bench, Cost, Workload, check, cost_cells, measure, output_of, say

TOPICS = 300
EACH = Workload(partitions=10, records=2_000, codec="lz4", value_bytes=200)
FEW_FILES = ["prlimit", "--nofile=200"]


def run(bench: Bench) -> None:
    topics, seed = [f"many.{n}" for n in range(bench.scaled(TOPICS))], bench.scratch / "seed"
    measure(bench.ktape(f"record -t {bench.judge.fill(EACH)} --until now --cassette {seed}"))
    rows, copies = [], 0
    try:
        for more in (1, 9):
            copies += more
            say(f"filling {len(topics)} topics to {copies * EACH.records:,} records each")
            play = f"play {seed} --create-topic --playback-rate 0 --timestamps original --number-of-runs {more}"
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(output_of, [bench.ktape(f"{play} -t {topic}") for topic in topics]))
            costs = round_trip(bench, topics, copies * EACH.records)
            records = len(topics) * copies * EACH.records
            rows += [[f"{records:,}", job, *cost_cells([cost])] for job, cost in costs.items()]
    finally:
        bench.judge(f"delete {' '.join(topics)}")
    title = f"{len(topics)} topics with {len(topics) * EACH.partitions:,} partitions, within 200 open files (one run)"
    bench.table(title, ["Records", "Job", *COST_HEADINGS], rows)
    bench.note("A restore's time includes the broker's creation of the topics.")


def round_trip(bench: Bench, topics: list[str], records_each: int) -> dict[str, Cost]:
    cassette = bench.scratch / "cassette"
    try:
        costs = {
            "record": measure(FEW_FILES + bench.ktape(f"record --include many[.].* --until now --cassette {cassette}")),
            "restore": measure(FEW_FILES + bench.ktape(f"restore {cassette} --topic-map *=restored.*")),
        }
        for topic in topics:
            check(bench.judge.written(f"restored.{topic}") == records_each, f"{topic} was not restored in full")
        for topic in topics[::30]:
            check(bench.judge(f"digest restored.{topic}") == bench.judge(f"digest {topic}"), f"{topic} differs")
    finally:
        bench.judge(f"delete {' '.join(f'restored.{topic}' for topic in topics)}")
    shutil.rmtree(cassette)
    return costs
