# The agent must work in the newest Python too.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python =3.14
  - coverage
