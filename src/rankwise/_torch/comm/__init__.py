"""Process groups, their operators, and the hooks that show each call."""
