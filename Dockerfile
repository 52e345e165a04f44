# docker build --target trainer --tag paceline .            the paceline command, and Fashion-MNIST
# docker build --target pytorch --tag paceline-pytorch .    with PyTorch and the Python package too
#
# For GPUs, give --build-arg BASE= an image that has the CUDA toolkit and cuDNN.
# docs/reference/kubernetes.md has the rest.
ARG BASE=debian:12

FROM ${BASE} AS trainer
WORKDIR /usr/src/paceline
COPY . .
RUN apt-get -qq update && apt-get -qq install --no-install-recommends ca-certificates make \
    && make build wheel CMAKE_FLAGS="-DPACELINE_ARROW=ON -DPACELINE_TESTS=OFF" \
    && cmake --install build/release --prefix /usr/local \
    && cp -r build/wheel /usr/local/share/paceline/wheel \
    && rm -rf build /root/.cache /var/lib/apt/lists/*
WORKDIR /usr/local/share/paceline
USER 1000:1000
CMD ["paceline", "--help"]

FROM trainer AS pytorch
USER root
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir torch==2.16.0 pyarrow wheel/*.whl
ENV PATH=/opt/venv/bin:$PATH
WORKDIR /usr/local/share/doc/paceline/examples
USER 1000:1000
CMD ["python"]
