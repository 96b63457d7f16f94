"""Matrix completion and the small studies."""
