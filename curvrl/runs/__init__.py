"""What the commands do: configuration, run folders, training, evaluation, sweeps and comparison."""
