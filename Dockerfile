# One image runs both the server and its etcd, which is Debian's build of etcd 3.5.
FROM python:3.13-slim-trixie AS build
WORKDIR /source
COPY pyproject.toml requirements.txt README.md ./
COPY client client
COPY adapters adapters
COPY apiserver apiserver
COPY certs certs
COPY tools tools
COPY manifests manifests
RUN python -m venv /opt/vnodeslice \
 && /opt/vnodeslice/bin/pip install --no-cache-dir --constraint requirements.txt ".[server]"

FROM python:3.13-slim-trixie
RUN apt-get update \
 && apt-get install --yes --no-install-recommends etcd-server etcd-client \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/vnodeslice /opt/vnodeslice
ENV PATH=/opt/vnodeslice/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
EXPOSE 8443
ENTRYPOINT ["vnodeslice"]
CMD ["serve", "--help"]
