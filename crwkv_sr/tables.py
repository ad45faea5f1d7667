"""Tables for a terminal, a spreadsheet, Markdown and LaTeX. The first line of each is its header."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from .atomic import replacing

Cell = str | int | float | None
Lines = Sequence[Sequence[str]]

_MATHS = r"""
    ±:\pm −:- ×:\times ÷:\div ·:\cdot ≥:\geq ≤:\leq ≠:\neq ≈:\approx ∼:\sim ∞:\infty ∈:\in √:\surd ∑:\sum
    ∂:\partial ∇:\nabla ⊙:\odot ⊕:\oplus ⊗:\otimes ℓ:\ell →:\rightarrow ←:\leftarrow ↔:\leftrightarrow
    ↑:\uparrow ↓:\downarrow ✓:\surd ✗:\times °:^\circ ¹:^1 ²:^2 ³:^3 ₀:_0 ₁:_1 ₂:_2
    α:\alpha β:\beta γ:\gamma δ:\delta ε:\varepsilon ζ:\zeta η:\eta θ:\theta ι:\iota κ:\kappa λ:\lambda μ:\mu µ:\mu
    ν:\nu ξ:\xi π:\pi ρ:\rho σ:\sigma τ:\tau υ:\upsilon φ:\varphi ϕ:\phi χ:\chi ψ:\psi ω:\omega
    Γ:\Gamma Δ:\Delta Θ:\Theta Λ:\Lambda Ξ:\Xi Π:\Pi Σ:\Sigma Φ:\Phi Ψ:\Psi Ω:\Omega
"""
_KNOWN_TO_LATEX = re.compile("[ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿĆćČčĚěĞğŁłŃńŐőŒœŘřŚśŞşŠšŰűŹ-ž–—‘’“”…†‡§]")
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    **{sign: f"${name}$" for sign, name in (entry.split(":") for entry in _MATHS.split())},
    **{character: f"${character}$" for character in "<>|"},
    **{character: f"{{{character}}}" for character in "[]*"},  # after \\ they would be read as its argument
}


def text(lines: Lines, names: int = 1) -> str:
    """The first `names` columns stand to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(widths[i]) if i < names else cell.rjust(widths[i]) for i, cell in enumerate(line)).rstrip()
        for line in lines
    )


def markdown(lines: Lines, caption: str) -> str:
    def escaped(cell: str) -> str:  # an underscore inside a word is plain text already
        return re.sub(r"[\\|`*<&$~]|\](?=\()|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(cell.split()))

    header, *body = (f"| {' | '.join(map(escaped, line))} |" for line in lines)
    return "\n".join([header, "|---|" + "---:|" * (len(lines[0]) - 1), *body, "", caption])


def latex(lines: Lines, caption: str) -> str:
    """A `table` that needs no package."""

    def escaped(cell: str) -> str:
        text = "".join(map(_in_latex, unicodedata.normalize("NFC", " ".join(cell.split()))))
        return re.sub(r"([-'])(?=\1)", r"\1{}", text)  # -- would become a dash

    header, *body = (" & ".join(map(escaped, line)) + r" \\" for line in lines)
    tabular = [rf"\begin{{tabular}}{{l{'r' * (len(lines[0]) - 1)}}}", r"\hline", header, r"\hline", *body, r"\hline"]
    start = [r"\begin{table}", r"\centering", rf"\caption{{{escaped(caption)}}}"]
    return "\n".join([*start, *tabular, r"\end{tabular}", r"\end{table}"])


def _in_latex(character: str) -> str:
    """One that pdfLaTeX does not know, and would stop at, stands as its code."""
    if character in _LATEX:
        return _LATEX[character]
    return character if _KNOWN_TO_LATEX.match(character) else f"(U+{ord(character):04X})"


def write_csv(lines: Sequence[Sequence[Cell]], path: Path) -> None:
    table = io.StringIO()
    guarded = ([_as_text(cell) if isinstance(cell, str) else cell for cell in line] for line in lines)
    csv.writer(table, quoting=csv.QUOTE_NONNUMERIC).writerows(guarded)
    with replacing(path) as file:
        file.write(table.getvalue().encode("utf-8-sig", "backslashreplace"))  # Excel needs the mark to read UTF-8


def _as_text(name: str) -> str:
    """A spreadsheet would run =A1.png as a formula, and turn an LMDB key such as 0801 or 1-2 into a number or date."""
    is_formula = name.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{name}" if is_formula or (name and not name.strip("0123456789.,:/-+eE% ")) else name
