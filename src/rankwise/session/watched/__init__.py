"""Runs in a process that someone else started: gives it the device, the instruments and an overseer.

`rankwise.pth` calls `boot.arm` as the interpreter starts. All the rest waits until the program imports torch.
"""
