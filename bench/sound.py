"""Sound under tools/virtual-audio. Cases: live (mic to Kafka to speakers), import (memory for a minute and an hour)."""

import bisect
import os
import random
import signal
import subprocess
import time
import wave
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from statistics import median
from threading import Thread

from .rig import COST_HEADINGS, ROOT, Bench, Cost, Process, beside, check, cost_cells, measure, output_of, say, spread

RUNS = 5
NOISE_SECONDS = 5
RATE = 44_100
BYTES_A_SECOND = 2 * RATE
PCM = f"--raw --format=s16le --rate={RATE} --channels=1"
PROBE_BYTES = 32

Studio = dict[str, str]


@dataclass(frozen=True)
class Hearing:
    delay_ms: float
    is_exact: bool


class Tap:
    """All that passes a device, and when."""

    def __init__(self, parec: subprocess.Popen[bytes]) -> None:
        self.sound = bytearray()
        self._arrivals: list[tuple[int, float]] = []
        Thread(target=self._listen, args=(parec,), daemon=True).start()

    def _listen(self, parec: subprocess.Popen[bytes]) -> None:
        assert parec.stdout
        with suppress(ValueError):  # the pipe is closed under us at the end
            while piece := parec.stdout.read(1 << 16):
                self._arrivals.append((len(self.sound) + len(piece), time.perf_counter()))
                self.sound += piece

    def time_of(self, probe: bytes) -> float | None:
        if (place := self.sound.find(probe)) < 0:
            return None
        return self._arrivals[bisect.bisect(self._arrivals, (place + len(probe), 0.0))][1]


@contextmanager
def running(script: str, studio: Studio) -> Iterator[subprocess.Popen[bytes]]:
    env, pipe = {**os.environ, **studio}, subprocess.PIPE
    with subprocess.Popen(["sh", "-c", script], 0, stdout=pipe, env=env, process_group=0) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def run(bench: Bench) -> None:
    cases = {"live": live, "import": importing}
    for case in bench.chosen(cases):
        cases[case](bench)


def live(bench: Bench) -> None:
    floors, hearings, recorders, players = [], [], [], []
    with beside([ROOT / "tools/virtual-audio"]) as studio:
        for seed in range(RUNS):
            with running(f"parec -d mic --latency-msec=10 {PCM} | pacat --latency-msec=20 {PCM}", studio):
                floors.append(speak(bench, studio, seed))
            with (
                bench.judge.topic(1) as topic,
                Process(bench.ktape(f"audio play -t {topic} --live"), studio) as player,
                Process(bench.ktape(f"audio record -t {topic}"), studio) as recorder,
            ):
                hearings.append(speak(bench, studio, seed))
                players.append(player.interrupt())
                recorders.append(recorder.interrupt())
            say(f"floor {floors[-1]}, ktape {hearings[-1]}")

    def cells(runs: list[Hearing]) -> list[str]:
        return [spread(run.delay_ms for run in runs), f"{sum(run.is_exact for run in runs)} of {len(runs)}"]

    def usage(costs: list[Cost]) -> list[str]:
        return [spread(100 * cost.cpu_s / cost.wall_s for cost in costs), spread(cost.peak_mib for cost in costs)]

    rows = [
        ["`parec` into `pacat`: the floor", *cells(floors), "", ""],
        ["`audio record`", "", "", *usage(recorders)],
        ["and `audio play --live`", *cells(hearings), *usage(players)],
    ]
    bench.table("From microphone to speakers", ["Path", "Delay, ms", "Bit-exact", "% of a core", "Peak, MiB"], rows)
    ratio = median(run.delay_ms for run in hearings) / median(run.delay_ms for run in floors)
    bench.note(f"ktape's delay is {ratio:.1f} times the floor.")


def speak(bench: Bench, studio: Studio, seed: int) -> Hearing:
    """Says seeded noise into the microphone, and listens for it at the speakers."""
    noise, file = random.Random(seed).randbytes(bench.scaled(NOISE_SECONDS) * BYTES_A_SECOND), bench.scratch / "noise"
    file.write_bytes(noise)
    with (
        running(f"parec -d mic_feed.monitor --latency-msec=10 {PCM}", studio) as said,
        running(f"parec -d speakers.monitor --latency-msec=10 {PCM}", studio) as heard,
    ):
        taps = Tap(said), Tap(heard)
        time.sleep(1.5)  # the path starts up and settles
        output_of(["pacat", "-d", "mic_feed", "--latency-msec=500", *PCM.split(), file], studio)
        time.sleep(1)
    probes = [noise[place : place + PROBE_BYTES] for place in range(0, len(noise), BYTES_A_SECOND // 21)]
    times = [[tap.time_of(probe) for tap in taps] for probe in probes]
    delays_ms = [1000 * (heard_s - said_s) for said_s, heard_s in times if said_s and heard_s]
    check(len(delays_ms) > len(probes) / 2, "most of the sound did not arrive")
    return Hearing(median(delays_ms), noise in taps[1].sound)


def importing(bench: Bench) -> None:
    rows, minute, file = [], random.Random(0).randbytes(60 * BYTES_A_SECOND), bench.scratch / "noise.wav"
    for minutes in (1, bench.scaled(60)):
        with wave.open(str(file), "wb") as wav:
            wav.setparams((1, 2, RATE, 0, "NONE", ""))
            for _ in range(minutes):
                wav.writeframes(minute)
        with bench.judge.topic(1) as topic:
            rows.append([str(minutes), *cost_cells([measure(bench.ktape(f"audio import {file} -t {topic}"))])])
            check(bench.judge.written(topic) == minutes * 60 * 50, "not every record of 20 ms was sent")
    bench.table("Importing a WAV file (one run)", ["Minutes", *COST_HEADINGS], rows)
