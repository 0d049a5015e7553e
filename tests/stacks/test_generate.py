"""transformers' `generate`, unchanged."""


def test_a_static_cache_is_compiled_and_gives_the_eager_tokens(launch, jobs):
    launched = launch("python", jobs / "static_cache.py")
    assert (launched.status, launched.findings) == (0, []), launched
    assert "compiled graphs: 1" in launched.output
    assert "runs without device graphs" in launched.output
