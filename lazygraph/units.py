"""Units as people write them, such as "-hartree/bohr", and their size in eV and Å."""

import ast
import math
import re
from functools import cache
from numbers import Real
from typing import NamedTuple

__all__: list[str] = []

Powers = tuple[int, ...]  # Of energy, length, charge and time.

DIMENSIONLESS, ENERGY, LENGTH = (0, 0, 0, 0), (1, 0, 0, 0), (0, 1, 0, 0)
FORCE, PRESSURE = (1, -1, 0, 0), (1, -3, 0, 0)
_CHARGE, _DIPOLE, _TIME = (0, 0, 1, 0), (0, 1, 1, 0), (0, 0, 0, 1)

_SPELLINGS = str.maketrans(
    {"^": "**", "\N{MIDDLE DOT}": "*", "⋅": "*", "×": "*", "\N{MINUS SIGN}": "-", "–": "-"}
    | {"[": "(", "]": ")", "{": "(", "}": ")", "%": " percent", "°": " deg", "\N{MICRO SIGN}": "μ"}
    | dict(zip("⁻¹²³⁴", "-1234", strict=True))
)
# Å3 and mol-1 are powers, but a0 is a name and 1e3 a number.
_BARE_POWER = re.compile(r"((?<![\w.])[^\W\d]+)(-?[1-9])(?![\w.])")
_BARE_PRODUCT = re.compile(r"(?<=[\w)])\s+(?=[^\W\d]|\()")
_PER_ATOM = re.compile(r"\s*(?:/|\bper\b)\s*(?:atom|at\b\.?)|\s+atom\^?-1", re.IGNORECASE)
_PER_CELL = re.compile(r"\s*(?:/|\bper\b)\s*(?:(?:unit )?cell|molecule)", re.IGNORECASE)
_FORMULA_UNIT = re.compile(r"\bf\.u\b\.?|formula unit")
_NO_UNIT = ("-", "none", "unitless", "dimensionless")
_MAX_LENGTH = 100
# Units that are recognised, but have no counterpart in eV and Å.
_UNCONVERTED = """
    K kelvin deg degC degree degrees rad percent ppm wt fu Hz kHz MHz GHz THz ns ms min h
    μm um mm cm km L mL cc mg g kg amu u Da mmol V mV μV uV S mS μS uS Ω ohm F W mW mJ mAh Wh pC μC
    T emu μB μ_B muB mu_B uB HV states atoms electrons count
""".split()
# These have a size in eV and Å, but a label in one of them is not on the scale of atoms.
_MACROSCOPIC = ("m", "N", "C", "s", "ps", "fs", "Pa", "pascal", "kPa", "MPa", "GPa", "bar", "kbar", "atm")


class Unit(NamedTuple):
    """A unit as it was written, and its size."""

    spelling: str
    factor: float | None  # Values are multiplied by it. None for a unit such as K.
    powers: Powers = DIMENSIONLESS
    is_per_atom: bool = False  # Whether it ends in "/atom", which `factor` leaves aside.
    is_atomic: bool = False  # Whether it is made of energies, lengths and charges on the scale of atoms.


def parse_unit(unit: object) -> Unit:
    """Return a unit from its text, or from a plain factor. Raise `ValueError` with the cause if it is bad."""
    try:
        if isinstance(unit, Real) and not isinstance(unit, bool):
            parsed = Unit(str(unit), float(unit))
        elif isinstance(unit, str) and len(unit) <= _MAX_LENGTH:
            parsed = _parse_text(unit.strip())
        else:
            raise SyntaxError
    except KeyError as error:
        known = ", ".join(_sizes())
        raise ValueError(f"{error.args[0]!r} is unknown. Use a number, or these: {known}") from None
    except (SyntaxError, ValueError, ArithmeticError):
        raise ValueError(
            'it is no unit. Join units with *, / and ^, as in "kcal/mol/Ang" or "-hartree/bohr^3"'
        ) from None
    if parsed.factor is not None and (parsed.factor == 0 or not math.isfinite(parsed.factor)):
        raise ValueError(f"it would multiply the values by {parsed.factor:g}. Give their real unit")
    return parsed


def is_unit(text: str) -> bool:
    """Tell whether a text, such as a table's cell, names a known unit. A number alone names none."""
    try:
        parse_unit(text)
    except ValueError:
        return False
    return re.fullmatch(r"[\d\s.eE+*/()-]*\d[\s.)]*", text) is None


def _parse_text(spelling: str) -> Unit:
    if spelling.strip("()[]").lower() in _NO_UNIT:
        return Unit(spelling, 1.0)
    text, per_atom = _PER_ATOM.subn("", _PER_CELL.sub("", spelling.translate(_SPELLINGS)))
    text = _BARE_POWER.sub(r"\1**\2", _FORMULA_UNIT.sub("fu", text).strip())
    tree = ast.parse(_BARE_PRODUCT.sub("*", text), mode="eval")
    factor, powers = _measure(tree.body)
    words = {_look_up(node.id) for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if not words.isdisjoint(_UNCONVERTED):
        return Unit(spelling, None, is_per_atom=bool(per_atom))
    # A bare J or kJ, without mol, is no energy of atoms.
    is_bulk = "mol" not in words and not words.isdisjoint(("J", "kJ", "cal", "kcal"))
    is_atomic = bool(words) and words.isdisjoint(_MACROSCOPIC) and not is_bulk
    return Unit(spelling, factor, powers, is_per_atom=bool(per_atom), is_atomic=is_atomic)


def _measure(node: ast.expr) -> tuple[float, Powers]:
    """Return the size of an expression. All but names, numbers, signs, products and powers is refused."""
    match node:
        case ast.Name(id=word):
            return _sizes().get(_look_up(word), (1.0, DIMENSIONLESS))
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return float(number), DIMENSIONLESS
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            factor, powers = _measure(operand)
            return (-factor if isinstance(sign, ast.USub) else factor), powers
        case ast.BinOp(left=left, op=ast.Mult() | ast.Div() as operator, right=right):
            first, first_powers = _measure(left)
            second, second_powers = _measure(right)
            pairs = zip(first_powers, second_powers, strict=True)
            if isinstance(operator, ast.Mult):
                return first * second, tuple(a + b for a, b in pairs)
            return first / second, tuple(a - b for a, b in pairs)
        case ast.BinOp(left=left, op=ast.Pow(), right=right):
            factor, powers = _measure(left)
            exponent, exponent_powers = _measure(right)
            if exponent.is_integer() and exponent_powers == DIMENSIONLESS:
                return factor**exponent, tuple(int(exponent) * power for power in powers)
    raise SyntaxError


def _look_up(word: str) -> str:
    """Return the usual spelling of a unit's name, or raise `KeyError`."""
    if word in _sizes() or word in _UNCONVERTED:
        return word
    for name in _sizes():
        # Capitals do not matter, except to tell milli from mega. A long name may be in the plural.
        is_prefixed = name[0] in "mM" and name[1:] in _sizes()
        spellings = (name.lower(), f"{name}s") if len(name) > 3 else (name.lower(),)
        if word.lower() in spellings and (name[0] == word[0] or not is_prefixed):
            return name
    raise KeyError(word)


@cache
def _sizes() -> dict[str, tuple[float, Powers]]:
    """Return the size of each known unit in eV and Å, with what it measures. The constants are ASE's."""
    from ase import units

    sizes = {
        ENERGY: {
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
        DIMENSIONLESS: {"mol": units.mol},
        LENGTH: {
            **dict.fromkeys(("Å", "A", "Ang", "angstrom", "ångström"), 1.0),
            **dict.fromkeys(("bohr", "a0"), units.Bohr),
            "pm": 1e-3 * units.nm,
            "nm": units.nm,
            "m": units.m,
        },
        FORCE: {"N": units.J / units.m, "nN": 1e-9 * units.J / units.m},
        PRESSURE: {
            **dict.fromkeys(("Pa", "pascal"), units.Pascal),
            "kPa": 1e3 * units.Pascal,
            "MPa": 1e6 * units.Pascal,
            "GPa": units.GPa,
            "bar": units.bar,
            "kbar": 1e3 * units.bar,
            "atm": 101_325 * units.Pascal,
        },
        _CHARGE: {"e": 1.0, "C": units.C},
        _DIPOLE: dict.fromkeys(("debye", "D"), units.Debye),
        _TIME: {"fs": units.fs, "ps": 1e3 * units.fs, "s": units.second},
    }
    return {name: (size, powers) for powers, named in sizes.items() for name, size in named.items()}
