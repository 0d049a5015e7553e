"""A model of CUDA's caching allocator, which turns a trace of allocations into reserved bytes."""
