# The newest CUDA build of PyTorch that conda-forge has. It runs on tests/simgpu.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - pytorch=2.10.0=cuda129*
  - numpy
  - lightning
  - transformers
  - accelerate
