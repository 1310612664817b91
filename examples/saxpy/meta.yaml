{% set digest = environ.get("DIGEST_SAXPY", "local") %}
{% set is_cuda = toolkit[:4] == "cuda" %}
{% set number = 200 if is_cuda else 0 %}

package:
  name: saxpy
  version: "1.0"

source:
  - path: src

build:
  skip: {{ toolkit[:4] == "rocm" }}
  number: {{ number }}
  string: {{ toolkit }}_pytorch{{ pytorch | replace(".", "") }}_h{{ digest }}_{{ number }}
  script_env:
    - GPU_CODE={{ cuda_architectures if is_cuda else "" }}

requirements:
  build:
    - {{ compiler("cxx") }}
    - {{ stdlib("c") }}
    - cmake >=3.27
    - ninja
    {% if is_cuda %}
    - {{ compiler("cuda") }}
    {% endif %}
  host:
    # boa first renders with no variant, and refuses the spec that this would leave.
    - libtorch {{ pytorch | default("0") }}.* {{ toolkit }}*
  run:
    - pytorch {{ pytorch }}.* {{ toolkit }}*

test:
  commands:
    - python "$PREFIX/share/saxpy/check.py"
