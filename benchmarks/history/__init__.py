"""What a long history costs: `python -m benchmarks.history`."""
