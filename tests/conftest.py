from hypothesis import HealthCheck, settings

# They need an environment of their own, and run only when they are named.
collect_ignore = ["stacks"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
