"""One module for each command, which it exports as `command`."""
