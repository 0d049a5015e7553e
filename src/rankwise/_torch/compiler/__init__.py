"""Dynamo and Inductor. Nothing here imports them before the program does."""
