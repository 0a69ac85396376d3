# The Python that runs the tests and their jobs, with the torchrun that they compare against.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python =3.13
  - pytorch-cpu =2.14
  - numpy
  - lightning
  - transformers
  - accelerate
  - hydra-core
  - cuda-version =12.9  # tests/simgpu is compiled against the headers that environment-cuda.yml runs on
  - cuda-nvml-dev
  - cuda-cudart-dev
  - cuda-crt-dev_linux-64
  - nccl
  - openmpi
  - mpi4py
  - jsonschema
  - pyyaml
  - py-spy
  - pip
  - scikit-build-core
  - pytest
  - pytest-xdist
  - ruff
  - mypy
