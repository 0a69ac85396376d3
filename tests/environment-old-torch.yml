# A PyTorch that speaks the store's older dialect.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python =3.11
  - pytorch-cpu =2.1
  - numpy <2
