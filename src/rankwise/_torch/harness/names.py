"""The modules of torch's test harness. Naming them imports nothing."""

import sys
from collections.abc import Callable

UTILITIES = "torch.testing._internal.common_utils"
PLATFORM = "torch.testing._internal.common_cuda"
INDUCTOR = "torch.testing._internal.inductor_utils"
DISTRIBUTED = "torch.testing._internal.common_distributed"
DEVICE_TYPES = "torch.testing._internal.common_device_type"
FSDP = "torch.testing._internal.common_fsdp"
DTENSOR = "torch.testing._internal.distributed._tensor.common_dtensor"

WITH_A_DEVICE = (DISTRIBUTED, DEVICE_TYPES, FSDP, DTENSOR)
"""Those that decide on import which device there is."""

PENDING = "_rankwise_pending"
"""An attribute of a test case, from when it asks for its processes until it waits for them."""

Patch = Callable[[object, str, object], None]
"""Like `setattr`, but can be undone."""


def is_test_class(candidate: type) -> bool:
    module = sys.modules.get(DISTRIBUTED)
    bases = (getattr(module, name, None) for name in ("MultiProcessTestCase", "MultiProcContinuousTest"))
    return issubclass(candidate, tuple(filter(None, bases)))
