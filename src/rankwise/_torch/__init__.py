"""Every private or version-dependent torch call, probed by feature."""
