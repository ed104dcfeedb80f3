"""1,000 busy partitions in S3: the objects of an interval, and opening 1,000 and 10,000 intervals."""

import json
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from .rig import (
    COST_HEADINGS,
    ROOT,
    Bench,
    Cost,
    Process,
    beside,
    check,
    cost_cells,
    measure,
    median_of,
    output_of,
    say,
)
from .rig.bucket import Bucket
from .rig.long_cassette import LongCassette

PARTITIONS = 1_000
SHORT = 1_000
LIVE_INTERVALS = 20
LIVE_INTERVAL_S = 2

Measure = Callable[[list[str], dict[str, str]], Cost]


def run(bench: Bench) -> None:
    with beside([ROOT / "tools/s3"]) as variables, bench.judge.topic(PARTITIONS) as topic:
        opening(bench, Bucket(variables), topic)
        writing(bench, Bucket(variables), topic)


def seed(bench: Bench, records_each: int) -> Path:
    """A cassette with so many records in each partition."""
    lines, cassette = bench.scratch / "seed.jsonl", bench.scratch / f"seed-{records_each}"
    lines.write_text("".join(f'{{"partition":{index},"value":"x"}}\n' * records_each for index in range(PARTITIONS)))
    output_of([bench.binary, "send", lines, "--cassette", cassette])
    return cassette


def measure_start(command: list[str], variables: dict[str, str]) -> Cost:
    """The wall time is that until it listens. The rest includes its stop."""
    began = time.perf_counter()
    with Process(command, variables) as recorder:
        while "listening" not in recorder.log():
            check(recorder.is_running(), recorder.log())
            time.sleep(0.002)
        wall_s = time.perf_counter() - began
        return replace(recorder.interrupt(), wall_s=wall_s)


def opening(bench: Bench, bucket: Bucket, topic: str) -> None:
    short, real = max(20, bench.scaled(SHORT)), bench.scratch / "real"
    source, rows, first_s = seed(bench, short), [], dict[str, float]()
    for intervals, runs in ((short, 1), (10 * short, 9)):
        say(f"generating {intervals:,} intervals")
        output_of(bench.ktape(f"record -t {topic} --from end --until now --cassette {real}"))
        output_of(bench.ktape(f"play {source} -t {topic} --playback-rate 0 --number-of-runs {runs}"))
        bucket.upload(f"long-{intervals}", LongCassette(real, intervals, int(time.time() * 1000)).files())
        shutil.rmtree(real)
        cassette, middle = bucket.url(f"long-{intervals}"), intervals // 2 + 10
        info = bench.ktape(f"info {cassette} --json")
        cat = bench.ktape(f"cat {cassette} -p 500 --from -{middle}m --until -{middle - 10}m")
        record = bench.ktape(f"record -t {topic} --cassette {cassette}")
        jobs: list[tuple[str, Measure, list[str]]] = [
            ("`info`", measure, info),
            ("`cat` of ten minutes", measure, cat),
            ("`record`, until it listens", measure_start, record),
            ("`record --until now`, nothing new", measure, [*record, "--until", "now"]),
        ]
        check(json.loads(output_of(info, bucket.variables))["records"] == PARTITIONS * intervals, "info is wrong")
        check(len(output_of(cat, bucket.variables).splitlines()) == 10, "cat is wrong")
        output_of(bench.ktape(f"verify {cassette} -p 500"), bucket.variables)
        for name, measured, command in jobs:
            with bucket.counted() as (variables, requests):
                measured(command, variables)
            costs = [measured(command, bucket.variables) for _ in range(bench.runs)]
            ratio = median_of(costs).wall_s / first_s.setdefault(name, median_of(costs).wall_s)
            rows.append([f"{intervals:,}", name, str(len(requests)), *cost_cells(costs), f"{ratio:.2f}"])
    bench.table("Opening a long cassette", ["Intervals", "Job", "Requests", *COST_HEADINGS, "Time, as a ratio"], rows)


def writing(bench: Bench, bucket: Bucket, topic: str) -> None:
    play = bench.ktape(f"play {seed(bench, 1)} -t {topic} --playback-rate 0")
    record = f"record -t {topic} --seal-interval {LIVE_INTERVAL_S}s --duration {LIVE_INTERVALS * LIVE_INTERVAL_S}s"
    command = bench.ktape(f"{record} --cassette {bucket.url('live')}")
    with bucket.counted() as (variables, requests), Process(command, variables) as recorder:
        while recorder.is_running():
            output_of(play)
            time.sleep(LIVE_INTERVAL_S / 8)
        cost = recorder.wait()
    info = json.loads(output_of(bench.ktape(f"info {bucket.url('live')} --json"), bucket.variables))
    check(info["records"] >= PARTITIONS * LIVE_INTERVALS, "the partitions were not busy")
    sizes = bucket.sizes("live")
    figures = [len(sizes), len(requests), (sum(sizes) - info["stored_bytes"]) / 1000]
    bench.table(
        f"Recording {PARTITIONS:,} busy partitions, in each of {LIVE_INTERVALS} intervals (one run)",
        ["Objects", "Requests", "Index and lists, kB", "Peak, MiB"],
        [[*(f"{figure / LIVE_INTERVALS:.1f}" for figure in figures), f"{cost.peak_mib:.0f}"]],
    )
