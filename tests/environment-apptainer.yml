channels:
  - conda-forge
  - nodefaults
dependencies:
  - apptainer
