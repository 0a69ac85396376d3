# Everything needed to build rankrun without root. scripts/demo uses this file when it has to.
name: rankrun-build
channels:
  - conda-forge
  - nodefaults
dependencies:
  - c-compiler
  - cxx-compiler
  - cmake >=3.22
  - ninja
  - ccache
  - libboost-devel >=1.81
  - cli11
  - fmt
  - yaml-cpp-static
  - mbedtls =3
  - openssl
  - gtest
  - gmock
  - rapidcheck
