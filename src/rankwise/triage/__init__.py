"""Turns failures into causes."""
