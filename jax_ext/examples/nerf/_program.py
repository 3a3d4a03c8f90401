"""Turn photographs into a radiance field, and that into pictures, a film and a mesh.

The field is an Instant-NGP. Photographs that have no poses get them from COLMAP first.
"""

from jax_ext.examples._common import program
from jax_ext.examples.nerf import _config
from jax_ext.examples.nerf._frames import Renderer
from jax_ext.examples.nerf._run import Run
from jax_ext.examples.nerf._training import Trainer


def main() -> None:
    example = program.Example("nerf", _config.choose, Run, Trainer, Renderer)
    parser = program.parser(example, __doc__, steps="10,000")
    program.main(example, program.arguments(parser))
