# The oldest PyTorch that rankrun supports, on CUDA 11 and an NCCL that sends no keep-alives.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - pytorch=2.1.2=cuda118*
  - nccl <2.24
  - numpy <2
