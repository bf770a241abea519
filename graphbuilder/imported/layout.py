"""How the entries of an axis are dealt over the sequence-parallel ranks."""

from dataclasses import dataclass, replace

from graphbuilder.imported.sizes import ONE, Size, Sizes, canonical, divide_up, product, quotient, total


@dataclass(frozen=True)
class Segment:
    """`count` pieces of `unit` entries each, such as an image's rows of tokens.

    Each rank holds equally many adjacent pieces, so the last ones may hold padding.
    """

    count: Size
    unit: Size = ONE

    @property
    def size(self) -> Size:
        return canonical(self.count * self.unit)

    def share(self, ranks: int) -> Size:
        return canonical(divide_up(self.count, ranks) * self.unit)


@dataclass(frozen=True)
class Layout:
    """An axis that is `segments` end to end, such as text and then image tokens, `repeats` times over."""

    axis: int
    segments: tuple[Segment, ...]
    repeats: Size = ONE

    @staticmethod
    def even(axis: int, size: Size) -> "Layout":
        return Layout(axis, (Segment(size),))

    @property
    def size(self) -> Size:
        return canonical(self.repeats * total(segment.size for segment in self.segments))

    @property
    def is_contiguous(self) -> bool:
        """True if each rank holds one run of entries."""
        return len(self.segments) == 1 and self.repeats == 1

    def share(self, ranks: int) -> Size:
        """The entries that a rank holds, with its padding."""
        return canonical(self.repeats * total(segment.share(ranks) for segment in self.segments))

    def on(self, axis: int) -> "Layout":
        return replace(self, axis=axis)

    def reshaped(self, shape: Sizes, new: Sizes) -> "Layout | None":
        """The layout that each rank's share has after a reshape, if its pieces lie along one axis there."""
        outer, inner = product((*shape[: self.axis], self.repeats)), product(shape[self.axis + 1 :])
        for axis in (axis for axis, size in enumerate(new) if size != 1):
            repeats = quotient(outer, product(new[:axis]))
            units = [
                quotient(product((each.unit, inner)), product(new[axis + 1 :])) for each in self.segments
            ]
            if repeats is not None and None not in units:
                segments = (
                    Segment(each.count, unit) for each, unit in zip(self.segments, units, strict=True)
                )
                layout = Layout(axis, tuple(segments), repeats)
                return layout if layout.size == new[axis] else None
        return None

    def cut(self, start: Size, size: Size) -> "tuple[Layout, Layout] | None":
        """The segments before `start`, and those of the next `size` entries, if it has borders there."""
        borders = [total(each.size for each in self.segments[:n]) for n in range(len(self.segments) + 1)]
        if self.repeats != 1 or start not in borders or (stop := canonical(start + size)) not in borders:
            return None
        first, last = borders.index(start), borders.index(stop)
        return replace(self, segments=self.segments[:first]), replace(
            self, segments=self.segments[first:last]
        )
