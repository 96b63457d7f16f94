"""One run: its config, its folder, its training and its evaluation."""
