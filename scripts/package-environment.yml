# The toolchain of scripts/package. Its sysroot is what keeps the packages at glibc 2.28.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gcc_linux-64 =14
  - gxx_linux-64 =14
  - sysroot_linux-64 =2.28
  - cmake >=3.22
  - ninja
  - ccache
  - libboost-devel =1.85
  - cli11
  - fmt
  - yaml-cpp-static
  - mbedtls =3
  - openssl =3
  - python =3.13
  - pip
  - scikit-build-core
  - auditwheel
  - patchelf
