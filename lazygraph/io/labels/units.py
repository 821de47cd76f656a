"""Units as users write them, such as "-hartree/bohr", and their size in eV and Å."""

import ast
import math
import re
from functools import cache
from numbers import Real
from typing import NamedTuple

POSITIONS = "positions"

Powers = tuple[int, ...]  # Of energy, length, charge and time.

_NUMBER, _ENERGY, _LENGTH = (0, 0, 0, 0), (1, 0, 0, 0), (0, 1, 0, 0)
_FORCE, _PRESSURE = (1, -1, 0, 0), (1, -3, 0, 0)
# The names whose kind of unit is known, each with an example.
_KINDS = {
    POSITIONS: (_LENGTH, "bohr"),
    **dict.fromkeys(("energy", "free_energy", "energies", "virial"), (_ENERGY, "hartree")),
    "forces": (_FORCE, "hartree/bohr"),
    "stress": (_PRESSURE, "GPa"),
}
_SIGNS = str.maketrans(
    {"^": "**", "\N{MIDDLE DOT}": "*", "×": "*", "\N{MINUS SIGN}": "-", "–": "-"}
    | dict(zip("⁻¹²³⁴", "-1234", strict=True))
)
# Å3 and mol-1 are powers, but a0 is a name and 1e3 a number.
_BARE_POWER = re.compile(r"((?<![\w.])[^\W\d]+)(-?[1-9])(?![\w.])")
_BARE_PRODUCT = re.compile(r"(?<=[\w)])\s+(?=[^\W\d]|\()")
_LONGEST = 100


class Unit(NamedTuple):
    spelling: str
    factor: float  # Values are multiplied by it.


def parse_unit(name: str, unit: object) -> Unit:
    """Return the unit that `units` gives to `name`: a text, or a plain factor. Raise `ValueError` if bad."""
    powers: Powers
    try:
        if isinstance(unit, Real) and not isinstance(unit, bool):
            factor, powers = float(unit), _NUMBER
        elif isinstance(unit, str) and len(unit) <= _LONGEST:
            text = _BARE_PRODUCT.sub("*", _BARE_POWER.sub(r"\1**\2", unit.strip().translate(_SIGNS)))
            factor, powers = _measure(ast.parse(text, mode="eval").body)
        else:
            raise SyntaxError
    except KeyError as error:
        raise ValueError(f"units gives {name!r} the unit {unit!r}, but {_unknown(error.args[0])}") from None
    except (SyntaxError, ValueError, ArithmeticError):
        raise ValueError(
            f"units gives {name!r} {unit!r:.{_LONGEST}}, which is no unit. "
            'Join units with *, / and ^, as in "kcal/mol/Ang" or "-hartree/bohr^3".'
        ) from None
    if not math.isfinite(factor) or factor == 0 or (name == POSITIONS and factor < 0):
        raise ValueError(f"units would multiply {name!r} by {factor:g}, for {unit!r}. Give its real unit.")
    if name in _KINDS and powers not in (_NUMBER, _KINDS[name][0]):
        raise ValueError(
            f"units gives {name!r} the unit {unit!r}, which measures something else. "
            f"Give one such as {_KINDS[name][1]!r}."
        )
    return Unit(str(unit).strip(), factor)


def _measure(node: ast.expr) -> tuple[float, Powers]:
    """Python only parses the text. All but names, numbers, signs, products and powers is refused here."""
    match node:
        case ast.Name(id=word):
            return _look_up(word)
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return float(number), _NUMBER
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            factor, powers = _measure(operand)
            return (-factor if isinstance(sign, ast.USub) else factor), powers
        case ast.BinOp(left=left, op=ast.Mult() | ast.Div() as operator, right=right):
            (first, first_powers), (second, second_powers) = _measure(left), _measure(right)
            power = 1 if isinstance(operator, ast.Mult) else -1
            powers = tuple(a + power * b for a, b in zip(first_powers, second_powers, strict=True))
            return (first * second if power == 1 else first / second), powers
        case ast.BinOp(left=left, op=ast.Pow(), right=right):
            (factor, powers), (exponent, exponent_powers) = _measure(left), _measure(right)
            if exponent.is_integer() and exponent_powers == _NUMBER:
                return factor**exponent, tuple(int(exponent) * power for power in powers)
    raise SyntaxError


def _look_up(word: str) -> tuple[float, Powers]:
    for name, size in _known_units().items():
        # Capitals do not matter, except to tell milli from mega.
        is_prefixed = name[0] in "mM" and name[1:] in _known_units()
        if name.lower() == word.lower() and (name[0] == word[0] or not is_prefixed):
            return size
    raise KeyError(word)


def _unknown(word: str) -> str:
    if word.lower() == "atom":
        return 'a label per atom stays per atom. Leave out "/atom".'
    return f"{word!r} is unknown. Use a number, or these: {', '.join(_known_units())}."


@cache
def _known_units() -> dict[str, tuple[float, Powers]]:
    from ase import units

    sizes = {
        _ENERGY: {
            "eV": 1.0,
            "meV": 1e-3,
            **dict.fromkeys(("hartree", "Ha", "Eh"), units.Hartree),
            "mHa": 1e-3 * units.Hartree,
            **dict.fromkeys(("rydberg", "Ry"), units.Rydberg),
            "J": units.J,
            "kJ": units.kJ,
            "cal": 1e-3 * units.kcal,
            "kcal": units.kcal,
            "invcm": units.invcm,
        },
        _NUMBER: {"mol": units.mol},
        _LENGTH: {
            **dict.fromkeys(("Å", "A", "Ang", "angstrom", "ångström"), 1.0),
            **dict.fromkeys(("bohr", "a0"), units.Bohr),
            "pm": 1e-3 * units.nm,
            "nm": units.nm,
            "m": units.m,
        },
        _FORCE: {"N": units.J / units.m, "nN": 1e-9 * units.J / units.m},
        _PRESSURE: {
            **dict.fromkeys(("Pa", "pascal"), units.Pascal),
            "kPa": 1e3 * units.Pascal,
            "MPa": 1e6 * units.Pascal,
            "GPa": units.GPa,
            "bar": units.bar,
            "kbar": 1e3 * units.bar,
            "atm": 101_325 * units.Pascal,
        },
        (0, 0, 1, 0): {"e": 1.0, "C": units.C},
        (0, 1, 1, 0): {"debye": units.Debye},
        (0, 0, 0, 1): {"fs": units.fs, "ps": 1e3 * units.fs, "s": units.second},
    }
    return {name: (size, powers) for powers, named in sizes.items() for name, size in named.items()}
