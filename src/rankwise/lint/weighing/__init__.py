"""Decides which of the fixes that the rules offer may be made, since one can depend on another."""
