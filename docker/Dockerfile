# From the root of the repository; docs/install.md has the commands.
# EXTRAS chooses the image: add cuda12 or cuda13 for a GPU. Those bring the CUDA libraries as
# wheels, and `docker run --gpus all` brings the driver, so a slim base is enough.
ARG BASE=python:3.12-slim-bookworm

# The compiler stays in this stage.
FROM ${BASE} AS built
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
ARG EXTRAS=formats,plot,onnx,remote
COPY pyproject.toml setup.py MANIFEST.in README.md /src/
COPY gpupca /src/gpupca
# pip would go on without the extension, so importing it is the check.
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir "/src[${EXTRAS}]" \
    && /opt/venv/bin/python -c "import gpupca.native.extension"

FROM ${BASE} AS installed
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
COPY --from=built /opt/venv /opt/venv
RUN useradd --create-home --uid 1000 gpupca && install -d -o gpupca /data
# Caches go where any user can write, so that `docker run --user` works.
ENV CUPY_CACHE_DIR=/tmp/cupy MPLCONFIGDIR=/tmp/matplotlib \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM installed AS test
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ make wordnet-base \
    && rm -r /var/lib/apt/lists
COPY --chown=gpupca . /src
WORKDIR /src
ARG TEST_EXTRA=bench
ENV VENV=/opt/venv
RUN make /opt/venv/.has-${TEST_EXTRA} && touch /opt/venv/.has-test && chown -R gpupca /src
USER gpupca
CMD ["make", "test"]

FROM installed AS runtime
USER gpupca
WORKDIR /data
ENTRYPOINT ["gpupca"]
CMD ["--help"]
