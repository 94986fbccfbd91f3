# The last stage is the image to install. It runs the server and the Jobs, and can also run etcd.
# `--target etcd` builds an image of etcd alone.
FROM python:3.13-slim-trixie AS etcd-packages
WORKDIR /packages
# The etcd of Debian trixie lacks fixes that vnodeslice relies on, so it comes from the next Debian release.
ARG ETCD_SUITE=forky
RUN apt-get update \
 && archive=$(apt-get indextargets --format '$(REPO_URI)' 'Codename: trixie' | head -n 1) \
 && keyring=$(ls /usr/share/keyrings/debian-archive-keyring.* | head -n 1) \
 && rm -f /etc/apt/sources.list.d/* \
 && echo "deb [signed-by=$keyring] $archive $ETCD_SUITE main" > /etc/apt/sources.list \
 && apt-get update \
 && apt-get download 'etcd-server=3.5.*' 'etcd-client=3.5.*' \
 && for package in *.deb; do dpkg --extract "$package" .; done \
 && mkdir -p /etcd/usr/local/bin \
 && cp usr/bin/etcd usr/bin/etcdctl /etcd/usr/local/bin \
 && cp --parents $(ldd usr/bin/etcd usr/bin/etcdctl | grep -o '\s/[^ ]*' | sort -u) /etcd \
 && usr/bin/etcd --version

FROM scratch AS etcd
COPY --from=etcd-packages /etcd /
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["etcd"]

FROM python:3.13-slim-trixie AS build
WORKDIR /source
COPY pyproject.toml requirements.txt README.md ./
COPY client client
COPY adapters adapters
COPY apiserver apiserver
COPY certs certs
COPY tools tools
COPY manifests manifests
# Only controllers use the kubernetes package, which would be half of the environment. The last line checks that.
RUN python -m venv /opt/vnodeslice \
 && /opt/vnodeslice/bin/pip install --no-cache-dir --constraint requirements.txt ".[server]" \
 && /opt/vnodeslice/bin/pip uninstall --yes kubernetes pip \
 && /opt/vnodeslice/bin/vnodeslice install --print --no-keys --image check > /dev/null

FROM python:3.13-slim-trixie
COPY --from=etcd-packages /etcd/usr/local/bin /usr/local/bin
COPY --from=build /opt/vnodeslice /opt/vnodeslice
ENV PATH=/opt/vnodeslice/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
EXPOSE 8443
ENTRYPOINT ["vnodeslice"]
CMD ["serve", "--help"]
