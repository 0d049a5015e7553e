"""A dry run: what each rank would need of a GPU, found without data or peers. See docs/dry-run.md."""
