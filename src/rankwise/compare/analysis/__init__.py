"""Lines two runs' recordings up and judges them. It needs neither torch nor a process."""
