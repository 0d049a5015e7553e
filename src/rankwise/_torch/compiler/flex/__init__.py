"""`flex_attention` as one operator in each direction, which keeps no dense scores."""
