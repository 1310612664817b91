"""Usage: render_meta.py RECIPES VARIANT_CONFIG RESULT

Runs in a builder's environment. Renders each meta.yaml without solving, and writes the result
as JSON.
"""

import json
import sys
from pathlib import Path

from conda_build import api

recipes, variant, result = map(Path, sys.argv[1:])
rendered = []
for recipe in sorted(recipes.glob("*/meta.yaml")):
    config = api.Config(exclusive_config_files=[str(variant)], croot=str(result.parent / "bld"))
    outputs = api.render(str(recipe.parent), config, finalize=False, bypass_env_check=True)
    rendered += [output.meta for output, _, _ in outputs if not output.skip()]
result.write_text(json.dumps(rendered))
