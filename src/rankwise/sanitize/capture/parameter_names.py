"""Names a parameter by its path in its model, as `named_parameters()` would."""

import weakref
from collections import Counter

import torch
from torch.nn import Module


class ParameterNames:
    """Learns of modules as they are built. It holds no parameter even weakly, for `swap_tensors`."""

    def __init__(self) -> None:
        # Oldest first, and by id, since a module may define `__eq__`.
        self._modules: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._names: dict[int, str] = {}
        self._paths: weakref.WeakKeyDictionary[Module, dict[int, str]] = weakref.WeakKeyDictionary()

    def registered(self, module: Module, _name: str, _member: object) -> None:
        """torch's hook for a new parameter or submodule."""
        if not torch.compiler.is_compiling():
            self._modules.setdefault(id(module), module)
            self._names.clear()
            self._paths.clear()

    def path_in(self, module: Module, parameter: torch.Tensor) -> str:
        if module not in self._paths:
            self._paths[module] = {id(held): path for path, held in module.named_parameters()}
        return self._paths[module].get(id(parameter), "")

    def name(self, parameter: torch.Tensor) -> str:
        """Such as `GPT.blocks.0.mlp.weight`. Empty for one that no known module holds."""
        if id(parameter) not in self._names:
            self._names.update(self._name_all())
        return self._names.setdefault(id(parameter), "")

    def _name_all(self) -> dict[int, str]:
        modules = list(self._modules.values())
        children = {id(child) for module in modules for child in module.children()}
        names: dict[int, str] = {}
        models: Counter[str] = Counter()
        for module in modules:
            if id(module) in children:
                continue
            # Ranks build their models in one order, which tells those of one class apart.
            kind = type(module).__name__
            models[kind] += 1
            which = f" (of {kind} number {models[kind]})" if models[kind] > 1 else ""
            for path, parameter in module.named_parameters():
                names.setdefault(id(parameter), f"{kind}.{path}{which}")
        return names
