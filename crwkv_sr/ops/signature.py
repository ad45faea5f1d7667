"""What an operator takes: its tensors with their axes, and then its options."""

from collections.abc import Mapping, Sequence

Sizes = Mapping[str, int]  # of the axes, by letter
_MATRICES = "CC", "CD", "DC", "EE"  # the last axes of the weights of linear layers


class Signature:
    """`tensors` has a word `name:axes` for each, with a letter or a fixed size for each axis. `options` is a schema.

    Tensors with the batch axis B are maps, and the others parameters.
    Options are flags, which choose among kernels, unless they are a `SymInt`.
    """

    def __init__(self, tensors: str, options: str, like: str) -> None:
        self.names, self.axes = zip(*(word.split(":") for word in tensors.split()), strict=True)
        self.count, self.like = len(self.names), self.names.index(like)
        self.maps = [i for i, axes in enumerate(self.axes) if axes[0] == "B"]
        self.parameters = [i for i in range(self.count) if i not in self.maps]
        self.matrices = {i for i, axes in enumerate(self.axes) if axes[-2:] in _MATRICES and i in self.parameters}
        self.shifts = {i for i, axes in enumerate(self.axes) if axes == "CKK"}
        self.options = options.split(", ") if options else []
        self.flags = [self.count + i for i, option in enumerate(self.options) if not option.startswith("SymInt")]

    def schema(self, *tensors: str) -> str:
        """The arguments of a custom operator that takes these tensors, by default its own."""
        return f"({', '.join([*(tensors or [f'Tensor {name}' for name in self.names]), *self.options, 'str backend'])})"

    def sizes(self, shapes: Mapping[int, Sequence[int]]) -> Sizes:
        """From the shapes of some tensors, by position. Kernels take bare pointers: this keeps them in bounds."""
        sizes: dict[str, int] = {}
        for i, shape in shapes.items():
            if len(shape) != len(self.axes[i]) or any(
                size != (int(axis) if axis.isdigit() else sizes.setdefault(axis, size))
                for axis, size in zip(self.axes[i], shape, strict=True)
            ):
                raise ValueError(f"{self.names[i]} must have shape [{', '.join(self.axes[i])}], not {list(shape)}")
        if sizes.get("K", 1) % 2 == 0:
            raise ValueError(f"a shift's kernel must have an odd size, not {sizes['K']}")
        if "E" in sizes and sizes["E"] != 2 * sizes["C"]:
            raise ValueError(f"a spectrum of {sizes['C']} channels does not have {sizes['E']} parts")
        if "G" in sizes and "C" in sizes and sizes["G"] * sizes["N"] != sizes["C"]:
            raise ValueError(f"{sizes['G']} heads of {sizes['N']} do not make {sizes['C']} channels")
        return sizes
