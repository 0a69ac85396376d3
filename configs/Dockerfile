# From the top of the checkout, after scripts/package:
#   docker build -f configs/Dockerfile --build-arg BASE=YOUR_IMAGE -t train build/packages
# Then: docker run --gpus all --shm-size 16g -v "$PWD:/job" train --nproc-per-node gpu train.py
# BASE needs Python with PyTorch, and glibc 2.28 or later.
ARG BASE=pytorch/pytorch
FROM $BASE

COPY *.tar.gz /tmp/
RUN tar -xf /tmp/rankrun-*.tar.gz --strip-components 1 -C /usr/local && rm /tmp/rankrun-*.tar.gz
WORKDIR /job
# As PID 1, rankrun reaps orphans and turns `docker stop` into a graceful stop, so no --init is
# needed. Docker kills after 10 s unless it is given --stop-timeout.
ENV RANKRUN_SHUTDOWN_TIMEOUT=8
ENTRYPOINT ["rankrun"]
