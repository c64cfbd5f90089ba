"""What `gpupca compress` writes: a codec, its codes, and any columns that were kept."""

from dataclasses import dataclass
from pathlib import Path

CODES, CODEC, COLUMNS = "codes.npy", "codec.safetensors", "columns.parquet"
NAMES = (CODES, CODEC, COLUMNS)


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def codec(self) -> Path:
        return self.path / CODEC

    @property
    def codes(self) -> Path:
        return self.path / CODES

    @property
    def columns(self) -> Path:
        """It exists only if columns were kept."""
        return self.path / COLUMNS

    def files(self) -> list[Path]:
        return [self.path / name for name in NAMES if (self.path / name).exists()]
