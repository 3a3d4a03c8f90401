"""A small multilayer perceptron, fused into one kernel each way.

Its JVP is a primitive of its own, which is linear in the tangents and transposes to the backward
kernel. So a `vmap` over rays adds rows to both kernels, and the weights get one gradient.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_ext._core import checks
from jax_ext._core.checks import Implementation
from jax_ext._core.gradients import define_jvp, define_transpose
from jax_ext._core.kernel import Arrays, Kernel, Shapes
from jax_ext._core.operation import operation
from jax_ext._core.signature import Signature

Activation = Literal["relu", "softplus", "silu", "sine"]
ACTIVATIONS: dict[str, Callable[[Array], Array]] = dict(
    relu=jax.nn.relu, softplus=jax.nn.softplus, silu=jax.nn.silu, sine=jnp.sin
)

_MOST_LAYERS, _MOST_WIDTH = 8, 128  # as in cuda/fields/mlp_network.h
_FEWEST_ROWS = 2**14
_MOST_STASHED = 864  # columns of a row that the backward kernel can keep in shared memory
_PARAMETERS = [f"{kind}{layer}" for layer in range(_MOST_LAYERS) for kind in ("weight", "bias")]
_OPERANDS = ["x", *_PARAMETERS]

Layer = tuple[Array, Array | None]  # a weight and its bias


def _layers(operands: Mapping[str, Any]) -> list[Layer]:
    count = sum(name.startswith("weight") for name in operands)
    return [(operands[f"weight{i}"], operands.get(f"bias{i}")) for i in range(count)]


def _product(a: Array, b: Array, dtype: Any, rounded: bool = False) -> Array:
    """Its sums are in at least float32 either way, but a `rounded` result is cheaper to write."""
    result = dtype if rounded else checks.accumulator(dtype)
    return jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type=result)


def _affine(x: Array, layer: Layer, dtype: Any, activation: str | None) -> Array:
    weight, bias = layer
    z = _product(x, weight, dtype, rounded=bias is None and activation in ("relu", None))
    return z if bias is None else z + bias.astype(z.dtype)


def _matmuls(x: Array, layers: Sequence[Layer], activation: str, dtype: Any) -> Array:
    for layer in layers[:-1]:
        x = ACTIVATIONS[activation](_affine(x, layer, dtype, activation))
    return _affine(x, layers[-1], dtype, None).astype(dtype)


def _forward_reference(activation: str, dtype: str, **operands: Any) -> Arrays:
    return dict(y=_matmuls(operands["x"], _layers(operands), activation, np.dtype(dtype)))


def _tangent_reference(activation: str, dtype: str, **operands: Array) -> Arrays:
    tangents = {name[2:]: x for name, x in operands.items() if name.startswith("t_")}
    run = lambda moving: _forward_reference(activation, dtype, **(operands | moving))
    return jax.jvp(run, ({name: operands[name] for name in tangents},), (tangents,))[1]


def _backward_reference(activation: str, dtype: str, d_y: Array, **operands: Array) -> Arrays:
    """Autodiff would round the weights' gradients to `dtype`, since it rounds the weights."""
    layers, inputs, pulls = _layers(operands), [operands["x"]], []
    for layer in layers[:-1]:
        x, pull = jax.vjp(
            ACTIVATIONS[activation], _affine(inputs[-1], layer, d_y.dtype, activation)
        )
        inputs.append(x)
        pulls.append(pull)
    found, cotangent = {}, d_y
    for i in reversed(range(len(layers))):
        found[f"d_weight{i}"] = _product(inputs[i].T, cotangent, d_y.dtype)
        found[f"d_bias{i}"] = cotangent.sum(0, np.float32)
        rounded = inputs[i].dtype == d_y.dtype
        found["d_x"] = _product(cotangent, layers[i][0].T, d_y.dtype, rounded)
        if i:
            cotangent = pulls[i - 1](found["d_x"])[0].astype(d_y.dtype)
    return found


def _output_shape(x: Any, dtype: str, **operands: Any) -> Shapes:
    return dict(y=((x.shape[0], _layers(operands)[-1][0].shape[1]), np.dtype(dtype)))


def _gradient_shapes(**operands: Any) -> Shapes:
    like = lambda x: None if x is None else (x.shape, x.dtype)
    return {f"d_{name}": like(operands.get(name)) for name in _OPERANDS}


def _tables(prefix: str) -> list[str]:
    return _PARAMETERS + [prefix + name for name in _PARAMETERS]


def _named(operands: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every operand that the kernels know, with None for those that this network lacks."""
    return {prefix + name: operands.get(name) for name in _OPERANDS}


def _worthwhile(batch: int, x: Any, fused: bool, **operands: Any) -> bool:
    """A lone layer has nothing to fuse, and a few rows do not repay packing the weights."""
    return fused and len(_layers(operands)) > 1 and batch * x.shape[0] >= _FEWEST_ROWS


def _gradient_pays(layers: Sequence[Layer]) -> bool:
    """False where XLA's own backward pass is faster than the kernel, as measured on an H100."""
    hidden = [weight.shape[1] for weight, _ in layers[:-1]]
    outer = layers[0][0].shape[0] + layers[-1][0].shape[1]
    if outer > _MOST_WIDTH and outer >= sum(hidden):  # there is little traffic to save
        return False
    stashed = outer + 2 * _MOST_WIDTH * len(hidden)
    return max(hidden, default=0) <= _MOST_WIDTH // 2 or stashed <= _MOST_STASHED


_forward = Kernel(
    "mlp", _output_shape, _forward_reference, tables=_PARAMETERS, worthwhile=_worthwhile
)
_tangent = Kernel(
    "mlp_tangent", _output_shape, _tangent_reference, tables=_tables("t_"), has_handler=False
)
_backward = Kernel(
    "mlp_backward",
    _gradient_shapes,
    _backward_reference,
    tables=_tables("d_"),
    optional=[f"d_{name}" for name in _OPERANDS],
    worthwhile=_worthwhile,
)


@define_jvp(_forward)
def _forward_jvp(sig: Signature, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
    return _tangent(_named(operands) | _named(tangents, "t_"), **sig.options)


@define_transpose(_tangent)
def _tangent_transpose(sig: Signature, operands: Arrays, linear: Any, cotangents: Arrays) -> Arrays:
    wanted = {name: f"d_{name[2:]}" for name in linear}
    given = _named(operands) | dict(d_y=cotangents["y"])
    found = _backward(given, outputs=wanted.values(), **sig.options)
    return {name: found[gradient] for name, gradient in wanted.items()}


def _checked(op: str, x: Any, weights: Any, biases: Any) -> dict[str, Array]:
    """The operands by the kernels' names."""
    if not isinstance(weights, list | tuple) or not weights:
        raise TypeError(f"{op}: weights must be a list of one or more [in, out] matrices")
    biases = [None] * len(weights) if biases is None else biases
    if not isinstance(biases, list | tuple) or len(biases) != len(weights):
        raise ValueError(f"{op}: biases must be a list of {len(weights)}, one for each weight")
    (x,) = checks.floats(op, x=x)
    checks.shape(op, "x", x, [..., "C"])
    operands, width, source = dict(x=x), x.shape[-1], "x"
    for i, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        (weight,) = checks.floats(op, **{f"weights[{i}]": weight})
        checks.shape(op, f"weights[{i}]", weight, [width, "out"], f"to follow {source}")
        operands[f"weight{i}"], width, source = weight, weight.shape[1], f"weights[{i}]"
        if bias is not None:
            (operands[f"bias{i}"],) = checks.floats(op, **{f"biases[{i}]": bias})
            checks.shape(op, f"biases[{i}]", operands[f"bias{i}"], [width], f"to match {source}")
    return operands


def _why_not_fused(layers: Sequence[Layer], dtype: np.dtype) -> str | None:
    widths = [size for weight, _ in layers for size in weight.shape]
    if dtype.itemsize != 2:
        return f"dtype is {dtype}, and the kernel needs float16 or bfloat16"
    if len(layers) > _MOST_LAYERS:
        return f"there are {len(layers)} layers, and the kernel takes {_MOST_LAYERS}"
    if max(widths) > _MOST_WIDTH:
        return f"a layer is {max(widths)} wide, and the kernel takes {_MOST_WIDTH}"
    return None


@operation("weights", "x", "biases")
def mlp(
    weights: Sequence[Annotated[ArrayLike, "_in _out"]],
    x: Annotated[ArrayLike, "*batch in_features"],
    *,
    biases: Sequence[Annotated[ArrayLike, "_out"] | None] | None = None,
    activation: Activation = "relu",
    dtype: DTypeLike | None = None,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, "*batch out_features"]:
    """Applies a fully fused multilayer perceptron (Müller et al., Neural Radiance Caching, 2021).

    Each layer rounds its input and its weights to `dtype`. Its sums, bias and activation are
    computed in at least float32, and so are the sums of the weights' gradients. In half precision,
    a network of up to 8 layers that are up to 128 wide is one kernel for the forward pass and one
    for the backward pass. Any other network runs as XLA's matmuls, and so by default do the few
    shapes for which those are faster.

    The op is differentiable to any order, in forward and reverse mode. Each gradient has the dtype
    of its operand.

    Args:
      weights: a list with the matrix of each layer. Under `vmap` over `x` they get one gradient.
      x: the inputs of the first layer.
      biases: a list with a vector or None for each layer.
      activation: "relu", "softplus", "silu" or "sine". It follows every layer but the last.
      dtype: the dtype of the arithmetic and of the result. By default it is the promoted dtype of
        the input and the parameters.
      deterministic: has no effect, since the kernels always give the same bits on every run.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The outputs of the last layer.

    Raises:
      TypeError: if `weights` is not a non-empty list, or an array or `dtype` is not a float.
      ValueError: if the layers' shapes do not chain, an option is invalid, or `implementation` is
        "cuda" for a network that cannot be fused.

    Examples:
      >>> print(mlp([jnp.array([[1.0, -1.0]]), jnp.ones((2, 1))], [[-3.0], [2.0]]).ravel())
      [3. 2.]
    """
    op = "mlp"
    checks.implementation(op, implementation)
    checks.one_of(op, "activation", activation, ACTIVATIONS)
    checks.static_bool(op, "deterministic", deterministic)
    operands = _checked(op, x, weights, biases)
    arithmetic = jnp.result_type(*operands.values()) if dtype is None else jnp.result_type(dtype)
    if arithmetic not in checks.FLOATS:
        raise TypeError(f"{op}: dtype is {arithmetic}, but must be a float of 16 bits or more")

    if reason := _why_not_fused(_layers(operands), arithmetic):
        if implementation == "cuda":
            raise ValueError(f'{op}: implementation="cuda" cannot run: {reason}')
        return _matmuls(operands["x"], _layers(operands), activation, arithmetic)
    readable = {
        name: x.astype(arithmetic if x.dtype == arithmetic else np.float32)
        for name, x in operands.items()
    }

    def run(operands: Arrays, fused: bool = True) -> Array:
        options: dict[str, Any] = dict(activation=activation, dtype=arithmetic.name, fused=fused)
        rows = operands["x"].ndim - 1
        found = _forward(_named(operands), row_ndim=rows, implementation=implementation, **options)
        return found["y"]

    if implementation is not None or _gradient_pays(_layers(operands)):
        return run(readable)
    # XLA's backward pass needs its own forward pass, so under differentiation nothing is fused.
    fused_alone = jax.custom_jvp(lambda operands: run(operands))
    fused_alone.defjvp(lambda xs, changes: jax.jvp(lambda x: run(x, fused=False), xs, changes))
    return fused_alone(readable)
