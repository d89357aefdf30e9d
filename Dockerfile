# An image for `oarlock serve` on a CPU. docs/guides/server.md says how to run it.
FROM python:3.11-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /source
RUN python -m venv /opt/oarlock && /opt/oarlock/bin/pip install --constraint /source/constraints.txt /source

FROM python:3.11-slim
COPY --from=build /opt/oarlock /opt/oarlock
ENV PATH=/opt/oarlock/bin:$PATH JAX_PLATFORMS=cpu XDG_CACHE_HOME=/tmp/cache
USER 65532:65532
EXPOSE 8501
# Within a container, loopback cannot be reached. Publishing the port decides who gets in.
ENTRYPOINT ["oarlock", "serve", "--host=0.0.0.0"]
CMD ["/model"]
