"""Finds the features that work on CUDA, and that torch switches off with no error on this rank's device."""

from types import CodeType, FrameType

import torch

from rankwise._torch.device import feature_hooks
from rankwise.devices.profile import CUDA, XPU
from rankwise.records.finding import Finding, Location, locate
from rankwise.records.instrument import Reporter
from rankwise.support.frames import Owner, Route, calling_route, owner_of

_CODE = "cuda-gated-feature"
_VENDORS = (CUDA.kind, XPU.kind)
_PASS_THE_TYPE = (
    "give it the device's type, such as device.type or torch.accelerator.current_accelerator().type."
)


class GatedFeatures:
    """An `Instrument` and a `FeatureListener`, for a rank on an accelerator."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._told: set[tuple[str, tuple[Location, ...]]] = set()

    def start(self, reporter: Reporter) -> None:
        self._reporter = reporter
        feature_hooks.install()
        feature_hooks.listener = self

    def explain(self, error: BaseException) -> None:
        return None

    def finish(self) -> None:
        pass

    def stop(self) -> None:
        feature_hooks.listener = None

    def crashed(self, error: Exception) -> None:
        self._reporter.crashed(error)

    def autocast_made(self, kind: str, dtype: torch.dtype, route: Route | None) -> None:
        if self._is_for_another(kind):
            self._warn(f'autocast("{kind}") does nothing on {self._kind}', _PASS_THE_TYPE, route)
        elif kind == self._kind != CUDA.kind and dtype == torch.float32:
            self._warn(
                f"autocast to float32 works only on CUDA; on {kind} it casts nothing",
                "use autocast(device.type, enabled=False), and convert the inputs with .float().",
                route,
            )

    def autocast_suspended(self, kind: str, caller: FrameType) -> None:
        is_torchs_own = owner_of(caller.f_code.co_filename) is Owner.MACHINERY
        if self._is_for_another(kind) and torch.is_autocast_enabled(self._kind) and not is_torchs_own:
            self._warn(
                f'autocast("{kind}", enabled=False) leaves autocast on for {self._kind}', _PASS_THE_TYPE
            )

    def scaler_made(self, kind: str, route: Route | None) -> None:
        if kind == CUDA.kind != self._kind:
            self._warn(
                f"this GradScaler is for CUDA and switches itself off on {self._kind}, "
                "so small float16 gradients become zero",
                "use torch.amp.GradScaler(device.type).",
                route,
            )

    def custom_forward_called(self, kind: str, function: CodeType | None) -> None:
        if not (self._is_for_another(kind) and torch.is_autocast_enabled(self._kind)):
            return
        decorated = None if function is None else Route((function.co_filename, function.co_firstlineno))
        self._warn(
            f"custom_fwd for {kind} does not see the autocast on {self._kind}, so it casts no input, "
            "and backward runs without autocast",
            _PASS_THE_TYPE,
            decorated,
        )

    def pinning_dropped(self) -> None:
        self._warn(
            f"torch's checkpoint stager pins memory only on CUDA, and drops pin_memory on {self._kind}",
            "use rankwise.staging.Stager, which pins on any accelerator.",
        )

    def _is_for_another(self, kind: str) -> bool:
        return kind in _VENDORS and kind != self._kind

    def _warn(self, message: str, hint: str, route: Route | None = None) -> None:
        rank = self._reporter.rank
        locations = locate(route or calling_route(), rank)
        # Only the innermost line counts, so a helper that many lines call is reported once.
        key = (message, locations[-1:])
        if key not in self._told and self._reporter.wants(_CODE):
            self._told.add(key)
            self._reporter.report(
                Finding(
                    code=_CODE,
                    severity="warning",
                    message=message,
                    hint=hint,
                    ranks=(rank,),
                    locations=locations,
                )
            )
