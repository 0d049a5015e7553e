"""How a device that torch does not ship joins it."""
