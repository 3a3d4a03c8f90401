"""The one file that knows JAX's versions and internals. Start here when a new JAX breaks something.

The rest of the library uses JAX's stable API, and the names below.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import checkify as _checkify
from jax._src import source_info_util
from jax._src.core import trace_state_clean
from jax._src.interpreters import partial_eval as pe
from jax.extend.core import Primitive, get_opaque_trace_state, no_effects
from jax.extend.mlir import lower_with_sharding_in_types
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

# Before jax 0.11, the CPU's compiler drops optimization barriers ahead of fusion.
CPU_KEEPS_BARRIERS = jax.__version_info__ >= (0, 11)

Tracer = jax.core.Tracer
Zero = ad.Zero  # a tangent or cotangent that is known to be zero
is_linear_operand = ad.is_undefined_primal  # in a transpose rule; its `aval` is its type
current_trace = get_opaque_trace_state  # equal only within one transformation of one function
is_eager = trace_state_clean  # outside every transformation
lower_function = mlir.lower_fun
constrain_sharding = lower_with_sharding_in_types
parse_attribute = mlir.ir.Attribute.parse
to_attribute = mlir.ir_attribute


def is_traced(tree: Any) -> bool:
    """Whether a value, or any leaf of a pytree, is unknown while tracing."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def zero_tangent(x: Any) -> Any:
    return Zero(jax.typeof(x).to_tangent_aval())


def varying_axes(x: Any) -> frozenset:
    """The axes of `shard_map` over which an array, or an array's type, differs between devices."""
    return (x if hasattr(x, "manual_axis_type") else jax.typeof(x)).manual_axis_type.varying


def default_matmul_precision() -> Any:
    config: Any = jax.config  # whose options have no types in jax 0.10
    return config.jax_default_matmul_precision


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """NumPy's broadcasting and jnp's default dtype promotion, whatever the user has set."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def primitive(name: str, run: Callable[..., Any], result_types: Callable[..., Any]) -> Primitive:
    """A primitive that returns a list. `run` is what it does outside `jit`."""
    made = Primitive(name)
    made.multiple_results = True
    made.def_impl(run)
    made.def_abstract_eval(result_types)
    return made


def define_lowering(p: Primitive, rule: Callable[..., Any], platform: str | None = None) -> None:
    """`rule(ctx, *values, **params)`, for one platform or for all the others."""
    mlir.register_lowering(p, rule, platform=platform)


def define_batching(p: Primitive, rule: Callable[..., Any]) -> None:
    """`rule(axis, arrays, dims, **params) -> (results, dims)`. See `batch_first` for `axis`."""
    batching.fancy_primitive_batchers[p] = rule


def batch_first(x: jax.Array, dim: int | None, axis: Any) -> jax.Array:
    """In a batching rule: `x` with the mapped axis in front, broadcast if it had none."""
    return batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)


def define_jvp(p: Primitive, rule: Callable[..., Any]) -> None:
    """`rule(arrays, tangents, **params) -> (results, tangents)`."""
    ad.primitive_jvps[p] = rule


def define_transpose(p: Primitive, rule: Callable[..., Any]) -> None:
    """`rule(cotangents, *arrays, **params) -> cotangents`."""
    ad.primitive_transposes[p] = rule


def define_pruning(p: Primitive, rule: Callable[[list[bool], Any], Any]) -> None:
    """`rule(used, eqn)` gives the equation to keep in dead code elimination, or None."""

    def prune(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
        eqn = rest[-1]  # from jax 0.12, the live inputs come before it
        kept = rule(used, eqn)
        return [kept is not None] * len(eqn.invars), kept

    pe.dce_rules[p] = prune


def never_prune(p: Primitive) -> None:
    """Keep a primitive that has no results in the jaxpr, as JAX keeps one that has an effect."""

    def stage(trace: Any, *tracers: Any, **params: Any) -> list[Any]:
        if all(tracer.pval.is_known() for tracer in tracers):
            return trace.default_process_primitive(p, tracers, params)
        operands = [trace.instantiate_const(tracer) for tracer in tracers]
        source = source_info_util.current()
        eqn = pe.new_eqn_recipe(trace, operands, [], p, params, no_effects, source)
        trace.effect_handles.append(pe.EffectHandle(operands, eqn))
        return []

    define_pruning(p, lambda used, eqn: eqn)
    pe.custom_partial_eval_rules[p] = stage  # which differentiating a scan or a cond goes through


def define_checkify(p: Primitive, replacement: Callable[..., Sequence[Any]]) -> None:
    """Under `checkify`, run `replacement(*arrays, **params)`, which may call `checkify.check`."""

    def rule(*args: Any, **params: Any) -> Any:
        at = next(i for i, x in enumerate(args) if isinstance(x, _checkify.Error))
        context, (error, enabled, *arrays) = args[:at], args[at:]  # jax 0.10 has no context
        jaxpr = jax.make_jaxpr(lambda *xs: replacement(*xs, **params))(*arrays)
        return _checkify.checkify_jaxpr(*context, jaxpr, enabled, error, *arrays)

    _checkify.error_checks[p] = rule


def barrier(value: Any) -> Any:
    """In a lowering rule: an MLIR value behind an optimization barrier."""
    return stablehlo.OptimizationBarrierOp([value]).results[0]


def platforms(ctx: Any) -> Sequence[str]:
    """The platforms that an operation is being lowered for."""
    return ctx.platforms or ctx.module_context.platforms


def partitions(ctx: Any) -> int:
    """Into how many pieces the compiler may still cut the operation being lowered."""
    axes = ctx.module_context.axis_context
    if hasattr(axes, "manual_axes"):  # inside shard_map
        count = axes.mesh.size
        for name in axes.manual_axes:
            count //= axes.mesh.shape[name]
        return count
    return getattr(axes, "num_devices", 1)
