"""Proves that the checkers can see on this build of torch.

They reach into torch's private parts, where a small change can blind them without any error. So a fault of
each family is planted on real ranks, and its finding is required. What was found once is not tried again.
"""

from rankwise.session.drivers.canary.proof import Proof, prove

__all__ = ["Proof", "prove"]
