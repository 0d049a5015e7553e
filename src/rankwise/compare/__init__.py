"""`rankwise compare`. `capture` runs in each rank; the rest reads what it recorded, without torch."""
