"""Usage: python probe.py MODULES RESULT

Imports the modules in a JSON list, and writes how that went as JSON. It runs in the environment
under test, so on any Python from 3.9 and with nothing of the driver.
"""

import importlib
import json
import sys
import traceback
from pathlib import Path


def main(modules: Path, result: Path) -> None:
    errors = {}
    for name in json.loads(modules.read_bytes()):
        print(f"import {name}", flush=True)  # The last such line names a module that crashes.
        try:
            importlib.import_module(name)
        except (Exception, SystemExit):
            errors[name] = traceback.format_exc()
            print(errors[name], flush=True)
    torch = sys.modules.get("torch")
    gpu = torch.cuda.get_device_name() if torch and torch.cuda.is_available() else None
    result.write_text(json.dumps({"errors": errors, "gpu": gpu}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
