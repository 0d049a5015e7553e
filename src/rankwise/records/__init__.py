"""The types that every layer shares. No torch and no pytest."""
