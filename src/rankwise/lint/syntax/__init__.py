"""A parsed file, and what can be known about its names, values and conditions."""
