"""Known failures: `known-failures.toml` and the `known_failure` marker."""
