# The prebuilt CPU stack: nothing to compile, but an older torch (2.1). Then add the plugin:
#   conda env create -f environment.yml && conda activate wlu && pip install --no-deps -e .
name: wlu
channels:
  - conda-forge
  - nodefaults
dependencies:
  - mmcv=2.1.0=cpu*
  - mmdet=3.3.0
  - mmengine
  - openmim
  - pip
  - pytest
  - pytest-xdist
  - python-build
  - setuptools<80
  - tqdm
