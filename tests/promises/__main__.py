"""Writes the JSON schemas, and adds what is new to the list of released names."""

import json

from tests.promises.schemas import FOLDER, schemas
from tests.promises.surface import RELEASED, surface

if __name__ == "__main__":
    for name, schema in schemas().items():
        (FOLDER / f"{name}.json").write_text(json.dumps(schema, indent=1) + "\n")
    RELEASED.write_text("\n".join(sorted({*RELEASED.read_text().splitlines(), *surface()})) + "\n")
