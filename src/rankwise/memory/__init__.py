"""Memory budgets, tracking and snapshots."""
