"""Records: tables of integers that grow with the data, and the names of their rows."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from .family import Columns
from .rows import RowId

SEQUENCES = "sequences"
#: The stored name of the table of runs, and of the column that says how many each sequence has.
RUNS = "pieces"
#: Tables of a `Stitched` report: its decoded genes by confidence; and with kept scores, the discordant sites.
#: A float is held as its bits.
CONFIDENCE = "confidence"
DISCORDANT_SITES = "disputed"


@dataclasses.dataclass
class Records:
    """Tables by name. A column ``row`` points into ``ids``, and a column ``sequence`` into the table `SEQUENCES`."""

    #: None for a row that is known by its number.
    ids: Sequence[RowId | None]
    tables: dict[str, Columns]

    def pack(self) -> Tensor:
        """Serialize to one self-describing int64 tensor, for checkpoints and collectives. These can be concatenated."""
        shapes = {
            table: {name: values.shape for name, values in columns.items()} for table, columns in self.tables.items()
        }
        text = json.dumps({"ids": self.ids, "shapes": shapes}).encode()
        header = np.frombuffer(text + b" " * (-len(text) % 8), dtype="<i8")
        values = (values.ravel() for columns in self.tables.values() for values in columns.values())
        return torch.from_numpy(np.concatenate([[len(header)], header, *values], dtype=np.int64))

    @classmethod
    def unpack(cls, packed: Sequence[Tensor]) -> Iterator[Records]:
        """Yield the records in `packed`, whose tensors each concatenate results of `pack`."""
        for tensor in packed:
            flat = tensor.cpu().numpy()
            offset = 0
            while offset < len(flat):
                header = json.loads(flat[offset + 1 : offset + 1 + flat[offset]].astype("<i8").tobytes())
                offset += 1 + flat[offset]
                tables: dict[str, Columns] = {table: {} for table in header["shapes"]}
                for table, shapes in header["shapes"].items():
                    for name, shape in shapes.items():
                        if min(shape) < 0:
                            raise ValueError(f"{table} has the shape {shape}")
                        tables[table][name] = flat[offset : offset + math.prod(shape)].reshape(shape)
                        offset += math.prod(shape)
                yield cls(header["ids"], tables)

    @classmethod
    def join(cls, parts: Sequence[Records]) -> Records:
        """Concatenate `parts`, at least one, and renumber their rows and sequences consecutively."""
        offsets = {
            "row": np.cumsum([0, *(len(part.ids) for part in parts)]),
            "sequence": np.cumsum([0, *(len(part.tables[SEQUENCES]["row"]) for part in parts)]),
        }

        def concatenate_column(table: str, name: str) -> np.ndarray:
            columns = [
                part.tables[table][name] + offsets[name][part_index] if name in offsets else part.tables[table][name]
                for part_index, part in enumerate(parts)
                if table in part.tables
            ]
            return np.concatenate(columns)

        # The last, as the first may be an empty one that lacks what is counted on the host.
        tables = {
            table: {name: concatenate_column(table, name) for name in columns}
            for table, columns in parts[-1].tables.items()
        }
        return cls([name for part in parts for name in part.ids], tables)

    def get_sequence_ids(self) -> list[RowId]:
        """Return the row id of each sequence, or the row index where there is no id."""
        return [row if (name := self.ids[row]) is None else name for row in self.tables[SEQUENCES]["row"].tolist()]


def join_confidence_tables(parts: Sequence[Records]) -> Columns:
    """Return the concatenated tables `CONFIDENCE` of `parts`, of which there may be none."""
    return {
        name: np.concatenate([np.zeros(0, dtype=np.int64), *(part.tables[CONFIDENCE][name] for part in parts)])
        for name in ("confidence", "right", "found")
    }
