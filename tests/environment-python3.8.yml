# The agent must work from this Python on.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python =3.8
