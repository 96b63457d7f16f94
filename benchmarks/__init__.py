"""The measurements behind the figures in the docs. Run `python -m benchmarks` to list them."""
