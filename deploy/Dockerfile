# From the root of the checkout: docker build -f deploy/Dockerfile -t fairgate .
ARG PYTHON_IMAGE=python:3.12-slim-bookworm

FROM ${PYTHON_IMAGE} AS build
# Any of: guardrails mcp exporter grpc. Empty gives the gateway alone.
ARG EXTRAS=all
WORKDIR /src
RUN python -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir "uv>=0.8,<1"
COPY pyproject.toml uv.lock ./
# The lock's versions and hashes, from whichever index this build is set up to use.
RUN /opt/uv/bin/uv export --quiet --frozen --no-default-groups --no-emit-project \
        $(for extra in $EXTRAS; do echo --extra $extra; done) --output-file requirements.txt \
    && python -m venv --without-pip /opt/fairgate \
    && /opt/uv/bin/uv pip install --python /opt/fairgate --link-mode copy --compile-bytecode \
        --require-hashes --requirement requirements.txt
COPY README.md LICENSE ./
COPY gateway gateway
COPY sidecars sidecars
COPY deploy/vllm/fairgate_scheduler.py deploy/vllm/
# python-hcl2 caches its grammar in its own folder, which nobody can write to later. Without the
# cache, every start would spend seconds on building it.
RUN /opt/uv/bin/uv pip install --python /opt/fairgate --link-mode copy --compile-bytecode \
        --no-deps . \
    && /opt/fairgate/bin/python -c "import hcl2; hcl2.loads('a = 1')" \
    && chmod -R a+rX /opt/fairgate

FROM ${PYTHON_IMAGE}
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin fairgate \
    && install -d -o fairgate -g fairgate -m 0700 /var/lib/fairgate
COPY --from=build /opt/fairgate /opt/fairgate
ENV PATH=/opt/fairgate/bin:$PATH PYTHONUNBUFFERED=1
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
# Where the admin commands look for gateway.hcl.
WORKDIR /etc/fairgate
VOLUME /var/lib/fairgate
EXPOSE 8080
ENTRYPOINT ["fairgate"]
CMD ["serve", "-c", "/etc/fairgate/gateway.hcl", "--listen", "0.0.0.0:8080", "--state-dir", "/var/lib/fairgate"]
