"""The faults that one rank can see by itself, and the digests that it sends for comparison."""
