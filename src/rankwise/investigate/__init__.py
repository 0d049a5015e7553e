"""`reproduce` and `verify`: they run pytest again and again, and compare what it recorded."""
