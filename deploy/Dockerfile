# A worker. From the top of the repository: docker build --file deploy/Dockerfile --tag flowcage-worker .
# The base needs glibc, libstdc++, Python 3.11 or later, and git.
ARG BASE=python:3.13
FROM ${BASE}
COPY . /src
RUN python3 -m venv /opt/flowcage && /opt/flowcage/bin/pip install --no-cache-dir '/src[kubernetes,models,postgres]'
ENV PATH=/opt/flowcage/bin:$PATH HOME=/tmp
USER 65534:65534
ENTRYPOINT ["flowcage"]
