"""Module calls and sharded parameters, as a training loop meets them."""
