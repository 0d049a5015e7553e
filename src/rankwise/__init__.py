"""Write a distributed PyTorch test once, run it on any accelerator or on none, and be told why it failed."""
