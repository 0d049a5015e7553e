"""What Rankwise does for a test that runs in pytest's own process."""
