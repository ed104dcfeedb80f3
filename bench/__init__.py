"""The benchmarks behind `scripts/bench`. Each module beside this one has a `run(bench)`; `rig` is their harness."""
