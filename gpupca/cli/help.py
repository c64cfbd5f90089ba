"""What `--help` says beyond each option's own line."""

import inspect
from typing import Any

from typer.core import TyperCommand

from gpupca.io.readers import FORMATS

INPUTS = f"INPUT is files, folders, globs or URLs of: {FORMATS}."
EXAMPLES = {
    "fit": [
        "fit shards/ -k 128 -o model.safetensors",
        "fit data.parquet --key embedding -k 95% -o model.safetensors",
    ],
    "transform": [
        "transform model.safetensors corpus/ --keep id -o reduced.parquet",
        "transform model.safetensors samples.csv --keep id -o scores.csv",
    ],
    "merge": ["merge a.safetensors b.safetensors -k 64 -o both.safetensors"],
    "info": ["info model.safetensors --plot model.png"],
    "outliers": ["outliers model.safetensors samples.csv --keep id --plot outliers.png"],
    "export": ["export model.safetensors -o model.onnx"],
    "compress": [
        "compress corpus/ --bytes 48 --clusters none --keep id -o week1",
        "compress corpus/ --keep id,lang -o corpus.gpupca",
    ],
    "add": ["add corpus.gpupca new/"],
    "remove": ["remove corpus.gpupca doc17 doc23", "remove corpus.gpupca --where lang=fr"],
    "compact": ["compact corpus.gpupca"],
    "decompress": ["decompress week1 -o restored.parquet"],
    "evaluate": ["evaluate corpus/ --recall 0.95"],
    "search": [
        "search week1 week2 --queries queries.npy -k 10 -o hits.parquet",
        "search corpus.gpupca --queries queries.npy --where lang=en",
    ],
    "doctor": ["doctor --device cuda"],
    "bench": ["bench embeddings.npy --plot speed.png"],
    "demo": ["demo"],
}


def epilog(examples: list[str], takes_inputs: bool) -> str:
    # A paragraph that starts with \b is not wrapped.
    lines = "\n".join(["\b", "For example:", *(f"  gpupca {line}" for line in examples)])
    return f"{INPUTS}\n\n{lines}" if takes_inputs else lines


class Command(TyperCommand):
    """Shows an argument by its name alone, where the parser would add braces and a Python type."""

    def get_short_help_str(self, limit: int = 45) -> str:
        return inspect.cleandoc(self.help or "").partition("\n")[0]

    def collect_usage_pieces(self, context: Any) -> list[str]:
        return [*(argument.metavar for argument in self._arguments()), "[OPTIONS]"]

    def format_options(self, context: Any, formatter: Any) -> None:
        arguments = self._arguments()
        options = (
            p.get_help_record(context) for p in self.get_params(context) if p not in arguments
        )
        sections = {
            "Arguments": [(argument.metavar, argument.help or "") for argument in arguments],
            "Options": list(filter(None, options)),
        }
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def _arguments(self) -> list[Any]:
        return [parameter for parameter in self.params if parameter.param_type_name == "argument"]
