"""A tensor whose axes are roles."""

from __future__ import annotations

import dataclasses

from torch import Tensor

from .._errors import check_choice
from .._public import public
from .formats import format_html_table, format_text_table


@public()
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class RoleTensor:
    """A tensor whose axes are roles, as ``Report.transitions()`` gives it.

    Index it by role names, from the first axis on. ``values`` is the plain tensor.
    """

    title: str
    axes: tuple[str, ...]
    roles: tuple[str, ...]
    values: Tensor

    def __getitem__(self, names: str | tuple[str, ...]) -> RoleTensor | float:
        names = names if isinstance(names, tuple) else (names,)
        if len(names) > len(self.axes):
            raise ValueError(f"{len(names)} roles were given for the axes {', '.join(self.axes)}")
        for name in names:
            check_choice("a role", name, self.roles)
        values = self.values[tuple(map(self.roles.index, names))]
        title = ", ".join([self.title, *(f"{axis} {name}" for axis, name in zip(self.axes, names, strict=False))])
        return RoleTensor(title, self.axes[len(names) :], self.roles, values) if values.dim() else values.item()

    def _format_tables(self) -> list[tuple[str, list[list[str]]]]:
        """Return the title and the text rows of each table to print: for a 3D tensor, one per role of axis 0."""
        if self.values.dim() == 3:
            return [table for role in self.roles for table in self[role]._format_tables()]  # type: ignore[union-attr]
        names = self.roles if self.values.dim() == 2 else ("",)
        rows = self.values.view(len(names), -1).tolist()
        body = [[name, *map(_format_value, row)] for name, row in zip(names, rows, strict=True)]
        return [(self.title, [[" \\ ".join(self.axes), *self.roles], *body])]

    def __repr__(self) -> str:
        return "\n\n".join(f"{title}\n{format_text_table(rows)}" for title, rows in self._format_tables())

    def _repr_html_(self) -> str:
        return "".join(format_html_table(rows, title) for title, rows in self._format_tables())


def _format_value(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return "n/a" if value != value else f"{value:.3g}"
