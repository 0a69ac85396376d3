# From the top of the checkout: docker build -f configs/Dockerfile --build-arg BASE=YOUR_IMAGE -t train .
# Then: docker run --gpus all --shm-size 16g -v "$PWD:/job" train --nproc-per-node gpu train.py
# BASE needs Python with PyTorch, and glibc 2.36 or later.
ARG BASE=pytorch/pytorch

FROM debian:12 AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
    g++ cmake ninja-build libboost1.81-dev libcli11-dev libfmt-dev libyaml-cpp-dev
COPY . /source
RUN cmake -S /source -B /build -G Ninja && cmake --build /build && cmake --install /build --prefix /rankrun

FROM $BASE
COPY --from=build /rankrun /usr/local
WORKDIR /job
# As PID 1, rankrun reaps orphans and turns `docker stop` into a graceful stop, so no --init is
# needed. Docker kills after 10 s unless it is given --stop-timeout.
ENV RANKRUN_SHUTDOWN_TIMEOUT=8
ENTRYPOINT ["rankrun"]
