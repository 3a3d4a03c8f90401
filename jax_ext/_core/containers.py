"""Making the library's containers pytrees that `jax.export` and Flax can serialise."""

import dataclasses
import importlib.machinery
import json
import sys
from types import ModuleType
from typing import Any, TypeVar

import jax

Container = TypeVar("Container", bound=type)

STATIC = dict(static=True)  # the metadata of a dataclass field that is not an array

_FLAX = "flax.serialization"
_dataclasses: list[type] = []


def container(cls: Container) -> Container:
    """Decorates a named tuple or a frozen dataclass that users get to hold.

    Static fields may be numbers, strings, None or tuples of them.
    """
    name = f"{cls.__module__}.{cls.__qualname__}"
    if not dataclasses.is_dataclass(cls):  # JAX and Flax know named tuples already
        jax.export.register_namedtuple_serialization(cls, serialized_name=name)
        return cls
    jax.tree_util.register_dataclass(cls)
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=name,
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=lambda text: _as_tuples(json.loads(text)),
    )
    _dataclasses.append(cls)
    if _FLAX in sys.modules:
        _register(sys.modules[_FLAX], cls)
    return cls


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _register(flax: ModuleType, cls: type) -> None:
    """As for Flax's own dataclasses, the state holds the arrays and the target gives the rest."""
    names = [field.name for field in dataclasses.fields(cls) if not field.metadata.get("static")]

    def save(x: Any) -> dict[str, Any]:
        return {name: flax.to_state_dict(getattr(x, name)) for name in names}

    def restore(target: Any, state: dict[str, Any]) -> Any:
        fields = {name: getattr(target, name) for name in names}
        return dataclasses.replace(target, **flax.from_state_dict(fields, state))

    flax.register_serialization_state(cls, save, restore, override=True)


class _RegisterWhenFlaxLoads:
    """An import hook. Flax is optional and slow to import, so this library must not import it."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == _FLAX else None
        if spec is None:
            return None
        load = spec.loader.exec_module

        def load_and_register(flax: ModuleType) -> None:
            load(flax)
            for cls in _dataclasses:
                _register(flax, cls)

        spec.loader.exec_module = load_and_register
        return spec


sys.meta_path.insert(0, _RegisterWhenFlaxLoads)
