"""The columns that rows are expected to have."""

from dataclasses import dataclass

from gpupca.inputs.matrix import Matrix


@dataclass(frozen=True)
class Columns:
    """The width that rows must have, and the names that they must have if they have any."""

    width: int
    names: tuple[str, ...] | None = None

    @classmethod
    def of(cls, rows: Matrix) -> "Columns":
        return cls(rows.shape[1], rows.names)

    def join(self, other: "Columns", owner: str, label: str | None = None) -> "Columns":
        """The columns that both describe; an error if they differ."""
        label = label or "X"
        if other.width != self.width:
            raise ValueError(
                f"{label} has {other.width} features, but {owner} is expecting {self.width} "
                "features as input"
            )
        if self.names and other.names and self.names != other.names:
            at = next(j for j in range(self.width) if self.names[j] != other.names[j])
            raise ValueError(
                f"the feature names should match those seen before, in the same order: column "
                f"{at} of {label} is {other.names[at]!r}, but {owner} has {self.names[at]!r}"
            )
        return self if self.names else other
