"""Regenerates the JSON schemas in `docs/schemas/`, and adds new public names to `released.txt`."""

import json

from tests.promises.schemas import SCHEMA_FOLDER, build_schemas
from tests.promises.surface import RELEASED, list_public_names

if __name__ == "__main__":
    for name, schema in build_schemas().items():
        (SCHEMA_FOLDER / f"{name}.json").write_text(json.dumps(schema, indent=1) + "\n")
    RELEASED.write_text("\n".join(sorted({*RELEASED.read_text().splitlines(), *list_public_names()})) + "\n")
