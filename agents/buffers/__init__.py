"""One store of raw steps, and the ways to draw from it."""
