# The agent must work from this Python on.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python =3.8
  - coverage
  - jemalloc =5.3.0  # this build has no aligned_alloc
