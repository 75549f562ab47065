# From the repository's root: docker build --file deploy/Dockerfile --tag raincap .
FROM python:3.11-slim

# The CPU build of torch comes first. The usual one would bring gigabytes of CUDA libraries.
COPY constraints.txt /source/
RUN pip install --no-cache-dir --constraint /source/constraints.txt --index-url https://download.pytorch.org/whl/cpu torch

COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[video,mqtt]" \
    && useradd --uid 1000 --create-home raincap \
    && install --directory --owner raincap /data

USER raincap
# The captioner is downloaded here on the first start.
ENV HF_HOME=/data/models
VOLUME /data
ENTRYPOINT ["raincap"]
CMD ["watch", "--config", "/config/cameras.toml", "--output", "/data/rows.jsonl", "--save", "/data/frames"]
