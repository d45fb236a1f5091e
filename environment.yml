# The prebuilt CPU stack: nothing to compile, but an older torch (2.1). Then add the plugin:
#   conda env create -f environment.yml && conda activate wlu && pip install --no-deps -e .
name: wlu
channels:
  - conda-forge
  - nodefaults
dependencies:
  - anyascii
  - filelock
  - huggingface_hub
  - mmcv=2.1.0=cpu*
  - mmdet=3.3.0
  - mmengine
  - openmim
  - pip
  - psutil
  - pytest
  - pytest-xdist
  - python-build
  - safetensors
  - setuptools<80
  - tqdm
  - pip:
      - av>=14.2
