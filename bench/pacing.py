"""How late played records reach the broker. Cases: shape (at 0.5x, 1x and 4x), rate (the highest that is held)."""

from dataclasses import dataclass
from pathlib import Path

from .rig import Bench, Cost, Workload, check, measure, say

ON_TIME_MS = 10
SHAPE_SECONDS = 20
STEADY = Workload(partitions=6, records=1_000_000, codec="lz4", value_bytes=200)
RECORDS_A_SECOND = [200_000, 400_000, 600_000, 800_000, 1_200_000, 1_600_000, 2_400_000, 3_200_000]
HEADINGS = ["Records", "Median late, ms", "99th percentile", "Worst", "CPU, s", "Peak, MiB"]


@dataclass(frozen=True)
class Outcome:
    """By the broker's own clock, which counts whole milliseconds."""

    records: int
    median_ms: float
    percentile_99_ms: float
    worst_ms: float
    cost: Cost

    def cells(self) -> list[str]:
        late = [f"{ms:.1f}" for ms in (self.median_ms, self.percentile_99_ms, self.worst_ms)]
        return [f"{self.records:,}", *late, f"{self.cost.cpu_s:.2f}", f"{self.cost.peak_mib:.0f}"]


def run(bench: Bench) -> None:
    cases = {"shape": shape, "rate": highest_rate}
    for case in bench.chosen(cases):
        cases[case](bench)


def shape(bench: Bench) -> None:
    source, seconds = "shape", bench.scaled(SHAPE_SECONDS)
    bench.judge(f"delete {source}")
    bench.judge(f"shape {source} --seconds {seconds}")
    cassette = record(bench, source)
    play(bench, source, cassette, rate=4)  # the broker's first requests of a kind are slow
    rows = [[f"{rate}x", *play(bench, source, cassette, rate).cells()] for rate in (0.5, 1, 4)]
    bench.table(f"Pacing of {seconds} s of quiet, ramp, burst and silence (one run)", ["Rate", *HEADINGS], rows)


def highest_rate(bench: Bench) -> None:
    source = bench.judge.fill(STEADY.times(bench.scale))
    cassette, rows, held = record(bench, source), [], 0
    play(bench, source, cassette, rate=200)
    for wanted in RECORDS_A_SECOND:
        # The source's records are a millisecond apart. Loops keep each step going for some seconds.
        outcome = play(bench, source, cassette, rate=wanted / 1000, loops=max(1, wanted // 400_000))
        rows.append([f"{wanted:,}", *outcome.cells()])
        if outcome.percentile_99_ms > ON_TIME_MS:
            break
        held = wanted
    bench.table("Pacing of records of 200 bytes (one run)", ["Records a second", *HEADINGS], rows)
    bench.note(f"The highest of these rates held with 99% within {ON_TIME_MS} ms: {f'{held:,}' if held else 'none'}.")


def record(bench: Bench, source: str) -> Path:
    cassette = bench.scratch / source
    measure(bench.ktape(f"record -t {source} --until now --cassette {cassette}"))
    return cassette


def play(bench: Bench, source: str, cassette: Path, rate: float, loops: int = 1) -> Outcome:
    partitions = len(bench.judge(f"partitions {source}"))
    with bench.judge.topic(partitions, "message.timestamp.type=LogAppendTime") as target:
        cost = measure(bench.ktape(f"play {cassette} -t {target} --playback-rate {rate} --number-of-runs {loops}"))
        records, median_ms, percentile_99_ms, worst_ms = bench.judge(f"lateness {source} {target} {rate}")[0].split()
    check(int(records) == loops * bench.judge.written(source), "not every record was played")
    say(f"{source} at {rate}x: 99% within {percentile_99_ms} ms")
    return Outcome(int(records), float(median_ms), float(percentile_99_ms), float(worst_ms), cost)
