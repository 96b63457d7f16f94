"""Many runs: grids and searches, here or on a cluster."""
