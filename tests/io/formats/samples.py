"""What the tests of several formats read."""

from ase.spacegroup import crystal

from lazygraph import load
from tests.io.inputs import write

QUARTZ = crystal(
    ["Si", "O"],
    [(0.4697, 0, 2 / 3), (0.4135, 0.2669, 0.7858)],
    spacegroup=154,
    cellpar=[4.916, 4.916, 5.405, 90, 90, 120],
)
QUARTZ.info.clear()
del QUARTZ.arrays["spacegroup_kinds"]
WATER_SDF = """{title}
  program 0101011200{dimension}

  3  0  0  0  0  0  0  0  0  0999 V2000
    0.0000    0.0000    0.0000 O   0  0
-1000.7500-1000.5900    0.0000 H   0  0
    0.7500    0.5900    0.0000 D   0  0
M  END
> <gap>
{gap}

>  <list>  (1)
1
2

$$$$
"""


def read(tmp_path, name, content, **options):
    return load(write(tmp_path, {name: content}) / name, **{"primitive": False} | options)


def sdf(title="water", gap="7.5", dimension="3D"):
    return WATER_SDF.format(title=title, gap=gap, dimension=dimension)


def antiferromagnet(moments):
    """The loops of a magnetic CIF whose centring reverses the given rows of moments."""
    return (
        "loop_\n_space_group_symop_magn_operation.id\n_space_group_symop_magn_operation.xyz\n"
        "1 x,y,z,+1\n2 x+1/2,y+1/2,z+1/2,-1\nloop_\n_atom_site_moment_label\n"
        + "".join(f"_atom_site_moment_crystalaxis_{axis}\n" for axis in "xyz")
        + moments
    )
