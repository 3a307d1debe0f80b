"""Speed and quality benchmarks, with peer libraries in the same run. Use `python -m benchmarks [SECTION...]`."""
