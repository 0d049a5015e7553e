"""`[tool.rankwise]` in pyproject.toml. No torch and no pytest."""
