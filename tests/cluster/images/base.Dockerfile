# Stands in for Python's official image, which cannot be pulled without a registry.
FROM scratch
COPY root /
# pip trusts what this machine trusts, in case it reaches its packages through a cache.
COPY ca-bundle.crt /etc/ssl/
ENV PATH=/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin PIP_CERT=/etc/ssl/ca-bundle.crt
