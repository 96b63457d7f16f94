"""The robots of docs/robots.md and docs/basketball.md."""
