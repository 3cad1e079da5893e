"""Our speed beside the peers'. Run `python -m benchmarks.speed`; `--help` lists the parts."""
