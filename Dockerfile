# Three targets: slim (the default, for remote backends), cpu and gpu. See docs/deploy.md.
# The secrets `pip_conf` and `ca_bundle` are optional, for builds behind a mirror. Neither ends up in a layer.
ARG PYTHON_IMAGE=python:3.11.14-slim-bookworm
ARG VLLM_IMAGE=vllm/vllm-openai:v0.33.0

# What the gateway needs, found with an empty package in its place, so that a change of its code leaves these layers alone.
FROM ${PYTHON_IMAGE} AS libraries
ARG PIP_CERT=/etc/ssl/certs/ca-certificates.crt
ARG PIP_NO_CACHE_DIR=1
COPY pyproject.toml constraints.txt constraints-local.txt /src/
RUN --mount=type=secret,id=pip_conf,target=/etc/pip.conf \
    --mount=type=secret,id=ca_bundle,target=/etc/ssl/certs/ca-certificates.crt \
    mkdir /src/gateway && touch /src/gateway/__init__.py /src/README.md \
    && python3 -m venv /opt/gateway \
    && /opt/gateway/bin/pip install -c /src/constraints.txt '/src[tiktoken,tracing]' \
    && /opt/gateway/bin/pip uninstall --yes verbatim-gateway

FROM libraries AS code
ARG PIP_CERT=/etc/ssl/certs/ca-certificates.crt
ARG PIP_NO_CACHE_DIR=1
COPY README.md LICENSE /src/
COPY gateway /src/gateway
RUN --mount=type=secret,id=pip_conf,target=/etc/pip.conf \
    --mount=type=secret,id=ca_bundle,target=/etc/ssl/certs/ca-certificates.crt \
    /opt/gateway/bin/pip install --no-deps --root /code /src

FROM libraries AS libraries-cpu
ARG PIP_CERT=/etc/ssl/certs/ca-certificates.crt
ARG PIP_NO_CACHE_DIR=1
# An index with CPU builds of torch. Without one, x86-64 gets the CUDA build, which is several GB larger.
ARG TORCH_INDEX_URL=
RUN --mount=type=secret,id=pip_conf,target=/etc/pip.conf \
    --mount=type=secret,id=ca_bundle,target=/etc/ssl/certs/ca-certificates.crt \
    /opt/gateway/bin/pip install -c /src/constraints-local.txt ${TORCH_INDEX_URL:+--extra-index-url "$TORCH_INDEX_URL"} \
    '/src[local,ctranslate2,mistral,tracing]' \
    && /opt/gateway/bin/pip uninstall --yes verbatim-gateway

FROM ${PYTHON_IMAGE} AS runtime
RUN useradd --uid 10001 --user-group --home-dir /cache --no-create-home gateway && install -d -o 10001 -g 10001 /cache
# Every library caches under HOME, so one volume holds it all. torch asks for USER when the uid has no name.
ENV PATH=/opt/gateway/bin:$PATH HOME=/cache HF_HOME=/cache/huggingface USER=gateway
USER 10001:10001
WORKDIR /cache
EXPOSE 8000
ENTRYPOINT ["gateway"]
CMD ["serve", "--config", "/etc/gateway/gateway.yaml", "--host", "0.0.0.0"]

FROM ${VLLM_IMAGE} AS gpu
ARG PIP_CERT=/etc/ssl/certs/ca-certificates.crt
ARG PIP_NO_CACHE_DIR=1
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY gateway /src/gateway
# vLLM's kernels are built for the packages beside them. Those stay as they are; constraints.txt pins only the rest.
RUN --mount=type=secret,id=pip_conf,target=/etc/pip.conf \
    --mount=type=secret,id=ca_bundle,target=/etc/ssl/certs/ca-certificates.crt \
    python3 -m pip list --format=freeze > /src/base.txt \
    && awk -F== '{ name = tolower($1); gsub(/[_.]/, "-", name) } !seen[name]++' \
       /src/base.txt /src/constraints.txt > /src/pins.txt \
    && python3 -m pip install -c /src/pins.txt '/src[tracing]' \
    && python3 -m pip install -c /src/pins.txt --no-deps bitsandbytes vllm-bnb-plugin
RUN useradd --uid 10001 --user-group --home-dir /cache --no-create-home gateway && install -d -o 10001 -g 10001 /cache
ENV HOME=/cache HF_HOME=/cache/huggingface USER=gateway VLLM_NO_USAGE_STATS=1
USER 10001:10001
WORKDIR /cache
EXPOSE 8000
ENTRYPOINT ["gateway"]
CMD ["serve", "--config", "/etc/gateway/gateway.yaml", "--host", "0.0.0.0"]

FROM runtime AS cpu
COPY --from=libraries-cpu /opt/gateway /opt/gateway
COPY --from=code /code/opt/gateway /opt/gateway

FROM runtime AS slim
COPY --from=libraries /opt/gateway /opt/gateway
COPY --from=code /code/opt/gateway /opt/gateway
