"""Speed and memory, as ratios measured side by side. `python -m benchmarks --help` lists the parts."""
